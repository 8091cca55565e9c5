"""Fine-tune a model: accelerate launch train.py --config neox.yaml [KEY=VALUE ...]"""

import sys

from finetune.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
