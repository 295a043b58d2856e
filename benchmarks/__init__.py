"""Speed and memory targets, as ratios against peers in one run. Start it with scripts/bench."""
