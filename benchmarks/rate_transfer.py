"""Whether the best learning rate stays where it is as a model grows wider.

python -m benchmarks.rate_transfer SHARDS FOLDER
"""

import sys
from pathlib import Path

from composer_lm import fit
from composer_lm.cli import quieten_libraries

WIDTHS = (32, 96, 256)
RATES = {"muon": (0.005, 0.01, 0.02, 0.04, 0.08), "adamw": (0.002, 0.004, 0.008, 0.016, 0.032)}
SETTINGS = {"model.n_layers": 2, "max_seq_len": 128, "max_duration": "200ba", "eval_interval": None}
SETTINGS |= {"eval_loader.max_rows": 512, "save_interval": None}


def main(shards: str, folder: str) -> None:
    quieten_libraries()
    for optimizer, rates in RATES.items():
        print(f"\n| `{optimizer}`, width | {' | '.join(map(str, rates))} |\n{'|---' * (len(rates) + 1)}|")
        for width in WIDTHS:
            model = {"model.d_model": width, "model.n_heads": width // 32, "model.base_width": WIDTHS[0]}
            losses = []
            for rate in rates:
                run = {"variables.data_local": shards, "run_dir": Path(folder, f"{optimizer}-{width}-{rate}")}
                rule = {"optimizer.name": optimizer, "optimizer.lr": rate}
                losses.append(fit("gpt", SETTINGS | model | run | rule)["metrics"]["val/loss"])
            cells = [f"**{loss:.3f}**" if loss == min(losses) else f"{loss:.3f}" for loss in losses]
            print(f"| {width} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
