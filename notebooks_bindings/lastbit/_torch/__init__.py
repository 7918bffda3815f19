"""What every op needs from torch."""
