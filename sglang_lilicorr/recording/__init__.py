"""What a server keeps of its requests, for training a drafter."""
