# A GPT with 85M parameters, not counting its embedding. With GPT-2's tokenizer it has GPT-2 small's 124M.
_target_: xltrain.experiments.lm.task.LanguageModel
width: 768
layers: 12
heads: 12
dropout: 0.0
tokenizer: ${oc.select:dataset.tokenizer,null}
