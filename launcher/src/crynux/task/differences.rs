//! Where the stock worker is known to give different results from ours.

use crynux_protocol::plan::Transformers;

use super::generation::is_plain_greedy;
use super::{Executor, LlmTask, StockLlm, images_differ_from_stock};
use crate::crynux::release::Stopping;

impl StockLlm {
    /// Why a task that we can run would not get the stock worker's bytes, if that is known.
    /// It costs no more than reading the model's tokenizer once, and the images' headers.
    pub fn differs_from_stock(&self, task: &LlmTask) -> Option<&'static str> {
        self.other_bytes(task).or_else(|| self.stock_failure(task))
    }

    /// The reason of [`Self::differs_from_stock`], if it is only that the stock worker fails, and so
    /// has no bytes to differ from.
    pub fn beyond_stock(&self, task: &LlmTask) -> Option<&'static str> {
        self.stock_failure(task).filter(|_| self.other_bytes(task).is_none())
    }

    fn stock_failure(&self, task: &LlmTask) -> Option<&'static str> {
        let (requested, why) = match task.release.stopping {
            Stopping::TokenizerEos => (
                task.generation_config.stop_strings.as_deref(),
                "the stock worker fails on stop_strings",
            ),
            // It takes them out of the settings, and transformers then puts the model's back.
            Stopping::AnyEosOrString => {
                (None, "the stock worker fails on a model that has stop_strings of its own")
            }
        };
        (self.generation_defaults().ok()?.stop_strings(requested) != Ok(None)).then_some(why)
    }

    fn other_bytes(&self, task: &LlmTask) -> Option<&'static str> {
        let (llm, defaults) = (&self.base, self.generation_defaults().ok()?);
        if !llm.model.plan().numerics.matches_transformers() {
            return Some("invariant numerics round differently from the stock worker");
        }
        if llm.has_remote_code {
            return Some("the stock worker runs the model's own Python code");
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
        let do_sample = defaults.resolve(task.generation_config.do_sample, "do_sample");
        if llm.missing_tower.is_some() && do_sample == Ok(Some(true)) {
            return Some("the stock worker spends the task's random draws on the missing tower");
        }
        let model = llm.model.description();
        if model.experts.is_some() && !llm.is_on_gpus && stops_rows_separately(task) {
            return Some(
                "on the CPU, experts round differently once the stock worker pads a sequence that \
                 has met a stop string",
            );
        }
        let copies_head = task.release.transformers == Transformers::V5_14
            && self.executor() == Executor::TensorParallel
            && model.tied_head
            && model.head_in_tp_plan;
        (copies_head && !is_plain_greedy(task, defaults)).then_some(
            "with a tied head under tensor parallel, the stock worker fails or gives different results \
             for anything but plain greedy; --mode device-map matches it",
        )
    }
}

/// Whether stock may feed a row its pad token where we go on with the row's own tokens.
fn stops_rows_separately(task: &LlmTask) -> bool {
    let config = &task.generation_config;
    task.release.stopping == Stopping::AnyEosOrString
        && config.num_return_sequences > Some(1)
        && config.stop_strings.iter().flatten().any(|string| !string.is_empty())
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
        task_for("3.5.0", settings, has_image)
    }

    fn task_for(version: &str, settings: &Value, has_image: bool) -> LlmTask {
        let image = json!([{"type": "image", "base64": "AAAA"}]);
        let messages =
            json!([{"role": "user", "content": if has_image { image } else { "a".into() }}]);
        let task = json!({
            "version": version, "model": "a/b", "messages": messages, "generation_config": settings,
        });
        LlmTask::parse(&task.to_string()).unwrap()
    }

    /// `generation` is the model's own `generation_config.json`.
    fn open(config: &Value, generation: Value, machine: &Machine) -> StockLlm {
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
        llm
    }

    fn reason(
        config: &Value,
        generation: Value,
        machine: &Machine,
        task: &LlmTask,
    ) -> &'static str {
        open(config, generation, machine).differs_from_stock(task).unwrap_or_default()
    }

    #[test]
    fn cards_choose_tokens_on_the_host_where_the_stock_worker_does() {
        let (llama, greedy) = (decoder("llama"), json!({"temperature": 0.5}));
        let others = [
            json!({"do_sample": true}),
            json!({"num_beams": 2}),
            json!({"repetition_penalty": 1.1}),
        ];
        for (version, machine, text, with_image) in [
            ("3.5.0", cards(1), false, true),
            ("3.5.0", cards(2), true, true),
            ("3.5.0", cards(3), false, true),
            ("3.5.0", cpu_ranks(2), false, false),
            ("3.8.0", cards(2), false, false),
        ] {
            let on_host = |own, asked| {
                let (llm, task) = (open(&llama, own, &machine), task_for(version, asked, false));
                assert_eq!(llm.differs_from_stock(&task), None);
                assert_eq!(llm.samples_on_host(&task_for(version, asked, true)), with_image);
                llm.prepare(&task).unwrap().job().sampling.on_host
            };
            assert!(!on_host(json!({}), &greedy));
            for settings in &others {
                // The model's own settings count as much as the task's.
                let found = [on_host(json!({}), settings), on_host(settings.clone(), &greedy)];
                assert_eq!(found, [text; 2], "{version}, {settings}, {machine:?}");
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
        let newer = task_for("3.8.0", &json!({"do_sample": true}), false);
        assert_eq!(reason(&tied, json!({}), &cpu_ranks(2), &newer), "");
    }

    #[test]
    fn stop_strings_are_beyond_stock_only_where_it_fails_and_nothing_else_differs() {
        let (stops, none) = (json!({"stop_strings": ["a"]}), json!({}));
        let verdict = |config: &Value, version, own: &Value, asked| {
            let llm = open(config, own.clone(), &cpu_ranks(1));
            let task = task_for(version, asked, false);
            (llm.differs_from_stock(&task).is_some(), llm.beyond_stock(&task).is_some())
        };
        let llama = decoder("llama");
        assert_eq!(verdict(&llama, "3.5.0", &none, &stops), (true, true));
        assert_eq!(verdict(&llama, "3.8.0", &none, &stops), (false, false));
        assert_eq!(verdict(&llama, "3.8.0", &stops, &none), (true, true));
        let gemma = json!({"model_type": "gemma3", "text_config": decoder("gemma3_text")});
        assert_eq!(verdict(&gemma, "3.5.0", &none, &stops), (true, false));

        let rows = json!({"stop_strings": ["a"], "do_sample": true, "num_return_sequences": 2});
        assert_eq!(verdict(&llama, "3.8.0", &none, &rows), (false, false));
        assert_eq!(verdict(&decoder("mixtral"), "3.8.0", &none, &rows), (true, false));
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
