from infeed.feed.mixing.weights import MixtureWeights as MixtureWeights  # MOVED
