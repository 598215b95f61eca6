"""A TensorFlow front half, trained with a PyTorch back half in another process.

    python examples/tensorflow_front.py

A TensorFlow tensor travels as values. Its graph stays on the tape, so the back half sends the
activation's gradient home, and the tape carries on from there.
"""

import multiprocessing

import torch

import gradwire as gw

STEPS = 40


def back_half(address: str) -> None:
    torch.manual_seed(0)
    head = torch.nn.Linear(16, 2)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.5)
    with gw.connect(address) as link:
        for _ in range(STEPS):
            activation, labels = link.recv()
            loss = torch.nn.functional.cross_entropy(head(activation.requires_grad_()), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            link.send((activation.grad, loss.item()))


def front_half(link: "gw.Link") -> None:
    import tensorflow as tf

    tf.random.set_seed(0)
    weight = tf.Variable(tf.random.normal((8, 16), stddev=0.3))
    for step in range(STEPS):
        x = tf.random.normal((64, 8))
        with tf.GradientTape() as tape:
            activation = tf.tanh(x @ weight)
        link.send((activation, tf.cast(x[:, 0] > x[:, 1], tf.int64)))
        gradient, loss = link.recv()
        gradient = tape.gradient(activation, weight, tf.constant(gradient.numpy()))
        weight.assign_sub(0.5 * gradient)
        if step in (0, STEPS - 1):
            print(f"step {step}: loss {loss:.4f}")


def main() -> None:
    with gw.listen("127.0.0.1:0") as listener:
        context = multiprocessing.get_context("spawn")
        back = context.Process(target=back_half, args=(listener.address,), daemon=True)
        back.start()
        with listener.accept() as link:
            front_half(link)
        back.join(60)


if __name__ == "__main__":
    main()
