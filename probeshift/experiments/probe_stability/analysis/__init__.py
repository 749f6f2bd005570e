"""The benchmark's statistics: cells, the leaderboard, H1 to H6 and the secondary analyses."""
