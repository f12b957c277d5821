"""Converts a small Mamba2 of transformers, teaches it to count, and lets it go on. It uses a GPU if there is one."""

import torch
import transformers

import depthwise.torch as dwt

NUMBERS = 16


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "state_size": 4, "n_groups": 1, "chunk_size": 4}
    config = transformers.Mamba2Config(vocab_size=NUMBERS, num_hidden_layers=2, **sizes)
    model = dwt.convert(transformers.Mamba2ForCausalLM(config).to(device))

    optimiser = torch.optim.AdamW(model.parameters(), lr=0.02)
    for step in range(21):
        runs = ((torch.randint(NUMBERS, (8, 1)) + torch.arange(12)) % NUMBERS).to(device)
        loss = model(runs, labels=runs, use_cache=False).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    def count_on() -> torch.Tensor:
        return model.eval().generate(torch.tensor([[3, 4, 5]], device=device), max_new_tokens=8)

    print("counting on from 3, 4, 5:", count_on()[0].tolist())
    print(dwt.report(model, count_on))


if __name__ == "__main__":
    main()
