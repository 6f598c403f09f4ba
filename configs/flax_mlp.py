# A Flax network with dropout, on digits that turn upside down and back.
from itertools import product
from typing import Any

from flax import linen as nn

import rolling_regret as rr


def get_config() -> dict[str, object]:
    own = {"data.generator": "turning", "model.name": "mlp", "user.dropout": 0.1}
    return own | {"data.limit": 20_000, "learners": "convg_adam", "step_sizes": (1e-3, 3e-3, 0.01)}


def streams() -> dict[str, object]:
    def turning(config: Any) -> Any:
        for count, (x, y) in enumerate(rr.streams.generate("digits", seed=config.data.seed)):
            yield (x[:, ::-1] if count // 3 % 2 else x), y

    return {"turning": turning}


def models() -> dict[str, object]:
    def mlp(config: Any, stream: Any) -> rr.Custom:
        dropout = nn.Dropout(config.user.dropout, deterministic=False)
        net = nn.Sequential([nn.Dense(64), nn.relu, dropout, nn.Dense(len(stream.classes))])

        def loss(params: Any, image: Any, label: Any, key: Any) -> Any:
            logits: Any = net.apply(params, image, rngs={"dropout": key})
            return -nn.log_softmax(logits)[label], {"accuracy": logits.argmax() == label}

        return rr.Custom(lambda key: net.init(key, stream.example), loss)

    return {"mlp": mlp}


def sweep(add: Any) -> None:
    for seed, size, dropout in product((0, 1), (8, 32), (0.0, 0.3)):
        add({"user.dropout": dropout}, seed=seed, batch_size=size)
