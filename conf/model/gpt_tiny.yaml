# A GPT with 0.1M parameters, not counting its embedding.
_target_: xltrain.experiments.lm.task.LanguageModel
width: 64
layers: 2
heads: 2
dropout: 0.0
tokenizer: ${oc.select:dataset.tokenizer,null}
