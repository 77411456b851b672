"""The parts of scripts/check-agents."""
