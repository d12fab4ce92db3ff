"""The cheapest change to a row that moves a ReLU network's prediction to a target."""
