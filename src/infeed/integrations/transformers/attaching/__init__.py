"""What `attach` does to a trainer that keeps its own batches.

`own_batches` sits in the trainer's loop, and is the place to start. `trainer_models` compacts the trainer's models,
which is right for any loss, and counts what that saves. `sums` says whether the loss is known to be a sum over
examples. If it is, `rows` takes the collated batches of a step apart, and `regrouping` chooses which examples share a
pass and how much each pass weighs. The passes then run through `passes.Runner`, as those of a Loader do.
"""
