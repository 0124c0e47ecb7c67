"""msprobe's monitors, over the hooks and fingerprints of trainprobe's own."""
