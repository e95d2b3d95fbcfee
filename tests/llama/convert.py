"""Fetches SmolLM2-360M-Instruct, and writes it as GGUF. llama.cpp's own converter needs PyTorch."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

wanted = ["config.json", "tokenizer.json", "model.safetensors"]
folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-360M-Instruct", allow_patterns=wanted))
config, tokenizer = (json.loads((folder / name).read_text()) for name in wanted[:2])
heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

out = gguf.GGUFWriter(partial := Path(f"{sys.argv[1]}.partial"), "llama")
out.add_context_length(config["max_position_embeddings"])
out.add_embedding_length(config["hidden_size"])
out.add_block_count(config["num_hidden_layers"])
out.add_feed_forward_length(config["intermediate_size"])
out.add_head_count(heads["q_proj"])
out.add_head_count_kv(heads["k_proj"])
out.add_rope_freq_base(config["rope_theta"])
out.add_layer_norm_rms_eps(config["rms_norm_eps"])

vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
special = {token["content"] for token in tokenizer["added_tokens"]}
tokens = sorted(vocabulary, key=vocabulary.get)
out.add_tokenizer_model("gpt2")
out.add_tokenizer_pre("smollm")
out.add_token_list(tokens)
out.add_token_types([gguf.TokenType["CONTROL" if t in special else "NORMAL"] for t in tokens])
out.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
out.add_bos_token_id(config["bos_token_id"])
out.add_eos_token_id(config["eos_token_id"])
out.add_add_bos_token(False)

data = np.memmap(folder / "model.safetensors", mode="r")
start = 8 + int.from_bytes(data[:8].tobytes(), "little")
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for name, entry in json.loads(data[8:start].tobytes()).items():
    if name == "__metadata__":
        continue
    first, last = (start + offset for offset in entry["data_offsets"])
    bfloat16 = data[first:last].view(np.uint16).reshape(entry["shape"])
    tensor, kind = (bfloat16.astype(np.uint32) << 16).view(np.float32), None
    if count := heads.get(name.split(".")[-2]):  # llama.cpp interleaves the halves of each head.
        tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
    if tensor.ndim == 2:
        tensor = gguf.quants.quantize(tensor, kind := gguf.GGMLQuantizationType.Q8_0)
    out.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor, raw_dtype=kind)
out.write_header_to_file()
out.write_kv_data_to_file()
out.write_tensors_to_file()
out.close()
partial.rename(sys.argv[1])
