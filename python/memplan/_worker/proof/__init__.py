"""The worker's part in the proof of a plan: it notes what the script can observe."""
