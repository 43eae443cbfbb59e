"""Each kind of target layer, in a tiny trained model with a trained drafter."""
