"""What belongs to one run, and needs no torch: its folder, its owner and its workers' orders."""
