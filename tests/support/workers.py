"""What a spawned worker runs. It must be able to import this by name."""

import torch

import tensorweir


def report(models, x, connection):
    results = []
    for model in models:
        with torch.no_grad():
            output = model(torch.from_numpy(x)).numpy()
        is_tied = model.blocks[3].weight is model.blocks[2].weight
        results.append((output, is_tied, tensorweir.stats(model).mapped))
    connection.send(results)
