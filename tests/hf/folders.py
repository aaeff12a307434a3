"""Saved transformers folders, and edits to them."""

import json

from safetensors.torch import load_file, save_file


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, changes):
    """Replace the tensors that `changes` names. None removes one."""
    path = folder / "model.safetensors"
    weights = {name: t.clone() for name, t in (load_file(path) | changes).items() if t is not None}
    save_file(weights, path)
