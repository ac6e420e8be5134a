"""Fine-tunes a Hugging Face causal language model on a text file, in full or with LoRA.

shoal run -n 2 examples/finetune_lm.py --model openai-community/gpt2 --text book.txt
"""

import argparse
import os
import zlib
from itertools import islice
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

import shoal

LAYOUT = ("pipeline", "tensor", "recompute")  # a checkpoint resumes under any


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=8, help="sequences, over all ranks")
    parser.add_argument("--sequence-length", type=int, default=128)
    parser.add_argument("--lr", type=float, help="default: 5e-5, or 5e-4 with LoRA")
    parser.add_argument("--lora", type=int, nargs="?", const=8, metavar="RANK", help="default: 8")
    parser.add_argument("--dropout", action="store_true", help="use the model's dropout")
    parser.add_argument("--eval-every", type=int, default=20, metavar="STEPS")
    parser.add_argument("--held-out", type=int, default=32, help="sequences, from the text's end")
    parser.add_argument("--zero", type=int, default=3)
    parser.add_argument("--pipeline", type=int, default=1, metavar="RANKS")
    parser.add_argument("--tensor", type=int, default=1, metavar="RANKS")
    parser.add_argument("--recompute", action="store_true", help="keep only each block's input")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--micro-batches", type=int, help="default: 1, or 2 x --pipeline")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a folder for the result")
    parser.add_argument("--checkpoints", help="saves and resumes here (default: by the arguments)")
    args = parser.parse_args()
    for name in ("steps", "sequence_length", "eval_every", "held_out"):
        if getattr(args, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    if args.out and args.out.is_file():
        parser.error(f"--out {args.out} is a file")
    if args.micro_batches is None:
        args.micro_batches = 2 * args.pipeline if args.pipeline > 1 else 1
    if args.checkpoints is None:
        # The same command resumes. Another experiment does not pick this one up.
        recipe = vars(args) | {"steps": 0, "out": "", "ranks": os.getenv("WORLD_SIZE", "1")}
        recipe = repr({name: value for name, value in recipe.items() if name not in LAYOUT})
        args.checkpoints = f"checkpoints/finetune-{zlib.crc32(recipe.encode()):08x}"
    return args


def read_sequences(args: argparse.Namespace, tokenizer) -> tuple[Tensor, Tensor]:
    """Sequences to train on, and held-out ones. Each has one more token, to be predicted."""
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"Cannot read {args.text} as UTF-8 text: {error}") from None
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    length = args.sequence_length
    if len(ids) <= 2 * length:
        raise SystemExit(f"{args.text} has {len(ids)} tokens; more than {2 * length} are needed.")
    sequences = ids.unfold(0, length + 1, length)
    held_out = max(min(args.held_out, len(sequences) // 10), 1)
    return sequences[:-held_out], sequences[-held_out:]


def build_model(args: argparse.Namespace) -> nn.Module:
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if args.sequence_length > getattr(model.config, "max_position_embeddings", float("inf")):
        raise SystemExit(
            f"{args.model} takes {model.config.max_position_embeddings} tokens at most."
        )
    if args.lora:
        import peft

        options = {"r": args.lora, "lora_alpha": 2 * args.lora, "target_modules": "all-linear"}
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    return model.train(args.dropout)


def loss_fn(model: nn.Module, ids: Tensor) -> tuple[Tensor, Tensor]:
    return shoal.losses.cross_entropy(model(ids[:, :-1], use_cache=False).logits, ids[:, 1:])


def main() -> None:
    args = parse()
    config = shoal.Config(
        zero=args.zero,
        **{name: getattr(args, name) for name in LAYOUT},
        precision=args.precision,
        micro_batches=args.micro_batches,
        clip_norm=1.0,
    )
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    train, held_out = read_sequences(args, tokenizer)
    torch.manual_seed(args.seed)
    model = build_model(args)
    rate = (5e-4 if args.lora else 5e-5) if args.lr is None else args.lr
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, args.steps)
    engine = shoal.Engine(model, optimizer, config, scheduler)
    torch.manual_seed(args.seed + 1 + engine.data_rank)  # each rank draws its own dropout

    def report(prefix: str) -> None:
        loss = engine.evaluate(engine.loader(held_out, args.batch_size, shuffle=False), loss_fn)
        if engine.rank == 0:
            print(f"Step {engine.steps}: {prefix}held-out loss {loss:.4f}", flush=True)

    engine.load(args.checkpoints, missing_ok=True)
    report(f"resumed from {args.checkpoints}, " if engine.steps else "")
    batches = engine.loader(train, args.batch_size, epochs=args.steps, seed=args.seed)
    for batch in islice(batches, max(args.steps - engine.steps, 0)):
        result = engine.train_step(batch, loss_fn)
        if engine.steps % args.eval_every == 0 or engine.steps == args.steps:
            report(f"train loss {result.loss:.4f}, ")
            engine.save(args.checkpoints, keep=2)

    if args.out:
        engine.export(args.out)
        if engine.rank == 0:
            tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
