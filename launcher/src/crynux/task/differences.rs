//! Where the stock worker is known to give different results from ours.

use super::generation::is_plain_greedy;
use super::{Executor, LlmTask, StockLlm, images_differ_from_stock};

impl StockLlm {
    /// Why a task that we can run would not get the stock worker's bytes, if that is known.
    /// It costs no more than reading the model's tokenizer once, and the images' headers.
    pub fn differs_from_stock(&self, task: &LlmTask) -> Option<&'static str> {
        let (llm, defaults) = (&self.base, self.generation_defaults().ok()?);
        if !llm.model.plan().numerics.matches_transformers() {
            return Some("invariant numerics round differently from the stock worker");
        }
        if llm.has_remote_code {
            return Some("the stock worker runs the model's own Python code");
        }
        if !matches!(
            defaults.stop_strings(task.generation_config.stop_strings.as_deref()),
            Ok(None)
        ) {
            return Some("the stock worker fails on stop_strings");
        }
        if task.has_custom_template() {
            return Some(
                "a task's own template may render differently from the stock worker's Jinja",
            );
        }
        if let Some(why) = images_differ_from_stock(task) {
            return Some(why);
        }
        if let (Executor::Classic, Some(why)) = (self.executor(), llm.compat.differs_on_device_map)
        {
            return Some(why);
        }
        if llm.missing_tower.is_some() && !is_plain_greedy(task, defaults) {
            return Some("the stock worker spends the task's random draws on the missing tower");
        }
        // Stock leaves these prompts' ids on the CPU, and transformers moves the logits to them.
        let samples_on_host = self.executor() == Executor::TensorParallel || task.has_images();
        if llm.is_on_gpus && samples_on_host && !is_plain_greedy(task, defaults) {
            return Some(
                "under tensor parallel or with images, the stock worker chooses tokens on the CPU, \
                 which gives different results for anything but plain greedy",
            );
        }
        let model = llm.model.description();
        let copies_head =
            self.executor() == Executor::TensorParallel && model.tied_head && model.head_in_tp_plan;
        (copies_head && !is_plain_greedy(task, defaults)).then_some(
            "with a tied head under tensor parallel, the stock worker fails or gives different results \
             for anything but plain greedy; --mode device-map matches it",
        )
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use crynux_protocol::description::DType;
    use crynux_protocol::message::Device;
    use crynux_protocol::weights::Weights;
    use serde_json::{Value, json};

    use super::*;
    use crate::devices::{Machine, Platform, Slot};
    use crate::models::{FileSet, ModelConfig};
    use crate::planner::PlanOptions;
    use crate::text::llm::Llm;

    const ON_THE_CPU: &str = "chooses tokens on the CPU";

    fn cards(count: usize) -> Machine {
        machine((0..count).map(|index| Device::Cuda { uuid: format!("GPU-{index}") }))
    }

    fn cpu_ranks(count: usize) -> Machine {
        machine(vec![Device::Cpu { threads: 1 }; count])
    }

    fn machine(devices: impl IntoIterator<Item = Device>) -> Machine {
        let slot = |device| Slot { device, name: "A device".into(), free_bytes: 1 << 36 };
        Machine {
            slots: devices.into_iter().map(slot).collect(),
            platform: Platform::Linux,
            replicas: 1,
        }
    }

    /// A config that tensor parallel can split over two ranks, but not over three.
    fn decoder(model_type: &str) -> Value {
        json!({
            "model_type": model_type, "hidden_size": 128, "intermediate_size": 256,
            "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2,
            "vocab_size": 64, "max_position_embeddings": 512,
        })
    }

    fn task(settings: &Value, has_image: bool) -> LlmTask {
        let image = json!([{"type": "image", "base64": "AAAA"}]);
        let messages =
            json!([{"role": "user", "content": if has_image { image } else { "a".into() }}]);
        let task = json!({"model": "a/b", "messages": messages, "generation_config": settings});
        LlmTask::parse(&task.to_string()).unwrap()
    }

    /// `generation` is the model's own `generation_config.json`.
    fn reason(
        config: &Value,
        generation: Value,
        machine: &Machine,
        task: &LlmTask,
    ) -> &'static str {
        let folder = tempfile::tempdir().unwrap();
        let words = json!({"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}});
        fs::write(folder.path().join("tokenizer.json"), words.to_string()).unwrap();
        fs::write(folder.path().join("generation_config.json"), generation.to_string()).unwrap();
        let config = ModelConfig::from_json(config.as_object().unwrap()).unwrap();
        let (path, options) = (folder.path().into(), PlanOptions::default());
        let (files, dtype) = (FileSet::of_settings(Vec::new), Some(DType::BFloat16));
        let llm = Llm::new(path, files, config, Weights::Random, dtype, machine, &options).unwrap();
        let llm = StockLlm::new(llm);
        llm.tokenizer().unwrap();
        llm.differs_from_stock(task).unwrap_or_default()
    }

    #[test]
    fn cards_match_only_plain_greedy_under_tensor_parallel_or_with_images() {
        let (llama, greedy) = (decoder("llama"), json!({"temperature": 0.5}));
        let others = [
            json!({"do_sample": true}),
            json!({"num_beams": 2}),
            json!({"repetition_penalty": 1.1}),
        ];
        for (machine, has_image, differs) in [
            (cards(1), false, false),
            (cards(2), false, true),
            (cards(3), false, false),
            (cards(1), true, true),
            (cards(2), true, true),
            (cards(3), true, true),
            (cpu_ranks(2), false, false),
            (cpu_ranks(1), true, false),
        ] {
            let why = |own, asked| reason(&llama, own, &machine, &task(asked, has_image));
            assert_eq!(why(json!({}), &greedy), "");
            for settings in &others {
                // The model's own settings count as much as the task's.
                for why in [why(json!({}), settings), why(settings.clone(), &greedy)] {
                    let is_right = if differs { why.contains(ON_THE_CPU) } else { why.is_empty() };
                    assert!(is_right, "{settings}, image {has_image}, {machine:?}: {why:?}");
                }
            }
        }
    }

    #[test]
    fn a_tied_head_matches_only_plain_greedy_under_tensor_parallel() {
        let mut tied = decoder("llama");
        tied["tie_word_embeddings"] = true.into();
        let why =
            |ranks, settings| reason(&tied, json!({}), &cpu_ranks(ranks), &task(&settings, false));
        assert!(why(2, json!({"do_sample": true})).contains("tied head"));
        assert_eq!([why(2, json!({})), why(3, json!({"do_sample": true}))], [""; 2]);
    }

    #[test]
    fn a_familys_quirks_send_its_tasks_to_the_stock_worker() {
        let why =
            |config, count| reason(config, json!({}), &cards(count), &task(&json!({}), false));
        let (text, mut phi) = (decoder("gemma3_text"), decoder("phi3"));
        let nested = json!({"model_type": "gemma3", "text_config": text});
        assert!([1, 3].iter().all(|&count| why(&nested, count).contains("Gemma 3")));
        assert_eq!([why(&nested, 2), why(&text, 1)], [""; 2]);

        let plain = phi.clone();
        phi["auto_map"] = json!({"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"});
        assert!(why(&phi, 1).contains("own Python code") && why(&plain, 1).is_empty());
    }
}
