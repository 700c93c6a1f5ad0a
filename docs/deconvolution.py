"""Draw the README's figure from its example: python docs/deconvolution.py."""

import re
from pathlib import Path

from matplotlib.figure import Figure

import mmcore

DOCS = Path(__file__).parent
readme = (DOCS.parent / "README.md").read_text(encoding="utf-8")
exec(re.search(r"```python\n(.*?)```", readme, re.S)[1], example := {})

X, truth = example["X"], example["truth"]
panels = {
    "The true rows": (mmcore.GaussianMixture(2).fit(truth), truth, "black"),
    "Noisy rows, errors ignored": (mmcore.GaussianMixture(2).fit(X), X, "#c1440e"),
    "Noisy rows, errors given": (example["model"], X, "#2a6f97"),
}
figure = Figure(figsize=(8, 2.8), layout="constrained")
for ax, (title, (model, rows, color)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
    mmcore.plot_mixture(model, rows[:1500], ax=ax, color=color)
    ax.set(title=title, xlim=(-5, 5), ylim=(-6, 6), xticks=[], yticks=[])
figure.savefig(DOCS / "deconvolution.png", dpi=90)
