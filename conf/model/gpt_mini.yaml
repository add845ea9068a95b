# A GPT with 3M parameters, not counting its embedding.
_target_: xltrain.experiments.lm.task.LanguageModel
width: 256
layers: 4
heads: 4
dropout: 0.0
tokenizer: ${oc.select:dataset.tokenizer,null}
