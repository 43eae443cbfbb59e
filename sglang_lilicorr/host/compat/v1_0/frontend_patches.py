"""The tokenizer manager's patches that only this version needs: none."""
