"""What the front ends for trainers share."""
