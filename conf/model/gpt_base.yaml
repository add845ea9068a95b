# A GPT with 25M parameters, not counting its embedding.
_target_: xltrain.experiments.lm.task.LanguageModel
width: 512
layers: 8
heads: 8
dropout: 0.0
tokenizer: ${oc.select:dataset.tokenizer,null}
