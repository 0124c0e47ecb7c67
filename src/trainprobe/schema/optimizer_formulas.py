"""MindSpore's optimizers in which equal settings do not give PyTorch's update."""

# Recorded as the setting `formula`, which explains a difference that is measured.
FORMULAS = {
    name: f"{text}, unlike experimental.optim.AdamW"
    for name, text in {
        "Adam": "MindSpore's Adam adds eps before it corrects the bias",
        "AdamWeightDecay": "AdamWeightDecay corrects no bias",
    }.items()
}
