"""The parts of scripts/check-crashes."""
