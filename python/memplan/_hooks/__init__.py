"""Watches real runs: memplan.profile, and the callbacks for Trainer and Lightning."""
