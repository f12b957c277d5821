"""Converts a small JAX network, and trains it to tell which way noisy stripes run. It uses a GPU if JAX has one."""

import jax
import jax.numpy as jnp
import numpy as np

import depthwise.jax as dwj

DIRECTIONS, SIZE, CHANNELS = 4, 16, 16


def stripes(count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    labels = random.integers(DIRECTIONS, size=count)
    angles, places = (labels * np.pi / DIRECTIONS).reshape(-1, 1, 1), np.arange(SIZE)
    phases = places * np.cos(angles) + places[:, None] * np.sin(angles) + random.uniform(0, 2 * np.pi, angles.shape)
    return random.normal(np.sin(phases), 0.5).astype(np.float32)[..., None], labels


def network(weights: dict[str, jax.Array], images: jax.Array) -> jax.Array:
    x = images * weights["spread"]
    x = jax.lax.conv_general_dilated(
        x,
        weights["depthwise"],
        (2, 2),
        "SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=CHANNELS,
    )
    return jax.nn.relu(x).mean((1, 2)) @ weights["classes"]


def main() -> float:
    random = np.random.default_rng(0)
    shapes = {"spread": (CHANNELS,), "depthwise": (5, 5, 1, CHANNELS), "classes": (CHANNELS, DIRECTIONS)}
    weights = {name: random.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}

    model = dwj.convert(network)

    def loss(weights: dict[str, jax.Array], images: jax.Array, labels: jax.Array) -> jax.Array:
        return -jax.nn.log_softmax(model(weights, images))[jnp.arange(len(labels)), labels].mean()

    @jax.jit
    def train(weights: dict[str, jax.Array], images: jax.Array, labels: jax.Array) -> tuple[jax.Array, dict]:
        value, gradients = jax.value_and_grad(loss)(weights, images, labels)
        return value, jax.tree.map(lambda weight, gradient: weight - 0.3 * gradient, weights, gradients)

    for step in range(100):
        value, weights = train(weights, *stripes(32, random))
        if step % 20 == 0:
            print(f"step {step}: loss {value:.3f}")

    images, labels = stripes(256, random)
    accuracy = float((jax.jit(model)(weights, images).argmax(1) == labels).mean())
    print(f"accuracy: {accuracy:.0%}")
    return accuracy


if __name__ == "__main__":
    main()
