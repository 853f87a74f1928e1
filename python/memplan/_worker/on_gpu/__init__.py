"""The workers that need a real GPU: they measure ops and cards, and verify plans."""
