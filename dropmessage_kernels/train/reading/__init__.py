"""From a user's files to nodes, edges and features, alike for training and predicting."""
