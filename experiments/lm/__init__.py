"""A GPT on packed text, trained to a budget of tokens: `experiment=lm`."""
