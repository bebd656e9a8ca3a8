//! How the families of decoders differ. Their defaults are those of `transformers`, which leaves them out of some files.

pub(crate) struct Family {
    /// The `model_type` of its `config.json`.
    pub name: &'static str,
    /// The class that it is saved from.
    pub architecture: &'static str,
    /// What a `config.json` means by leaving a key out, as JSON.
    pub defaults: &'static str,
    /// Whether queries, keys and values have biases, though no key says so and the layer after them has none.
    pub always_biases_attention: bool,
    /// Whether each head's queries and keys are normalized.
    pub normalizes_heads: bool,
    /// Whether what attention and the feed-forward block add to the stream is normalized too.
    pub normalizes_results: bool,
    /// What a norm adds to its stored gains.
    pub gain_offset: f32,
    /// Whether embeddings are multiplied by the root of their width.
    pub scales_embeddings: bool,
    pub pattern: Pattern,
}

/// How its blocks differ from each other.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pattern {
    Uniform,
    /// Those from `max_window_layers` on may have a window.
    WindowsLast,
    /// Most have a window, and a rotary base of their own.
    WindowsBetween,
    /// Some have no rotary embedding.
    SomeUnrotated,
}

const LLAMA: Family = Family {
    name: "llama",
    architecture: "LlamaForCausalLM",
    defaults: r#"{"vocab_size": 32000, "max_position_embeddings": 2048, "rope_theta": 10000, "hidden_act": "silu",
        "tie_word_embeddings": false, "attention_bias": false, "mlp_bias": false}"#,
    always_biases_attention: false,
    normalizes_heads: false,
    normalizes_results: false,
    gain_offset: 0.0,
    scales_embeddings: false,
    pattern: Pattern::Uniform,
};

pub(super) static FAMILIES: [Family; 5] = [
    LLAMA,
    Family {
        name: "smollm3",
        architecture: "SmolLM3ForCausalLM",
        defaults: r#"{"vocab_size": 128256, "max_position_embeddings": 32768, "rope_theta": 2000000, "hidden_act": "silu",
            "tie_word_embeddings": true, "attention_bias": false, "mlp_bias": false, "num_key_value_heads": 4,
            "no_rope_layer_interval": 4}"#,
        pattern: Pattern::SomeUnrotated,
        ..LLAMA
    },
    Family {
        name: "qwen2",
        architecture: "Qwen2ForCausalLM",
        defaults: r#"{"vocab_size": 151936, "max_position_embeddings": 32768, "rope_theta": 10000, "hidden_act": "silu",
            "tie_word_embeddings": false, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}"#,
        always_biases_attention: true,
        pattern: Pattern::WindowsLast,
        ..LLAMA
    },
    Family {
        name: "qwen3",
        architecture: "Qwen3ForCausalLM",
        defaults: r#"{"vocab_size": 151936, "max_position_embeddings": 32768, "rope_theta": 10000, "hidden_act": "silu",
            "tie_word_embeddings": false, "attention_bias": false, "num_key_value_heads": 32, "head_dim": 128,
            "sliding_window": 4096, "max_window_layers": 28}"#,
        normalizes_heads: true,
        pattern: Pattern::WindowsLast,
        ..LLAMA
    },
    Family {
        name: "gemma3_text",
        architecture: "Gemma3ForCausalLM",
        defaults: r#"{"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1000000,
            "rope_local_base_freq": 10000, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
            "attention_bias": false, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
            "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
            "final_logit_softcapping": null}"#,
        normalizes_heads: true,
        normalizes_results: true,
        gain_offset: 1.0,
        scales_embeddings: true,
        pattern: Pattern::WindowsBetween,
        ..LLAMA
    },
];
