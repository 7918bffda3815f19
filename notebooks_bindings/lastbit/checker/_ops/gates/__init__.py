"""The gates of the gated delta rule."""
