//! A task's `quantization_config`, of which only bitsandbytes' two modes run here.

use crynux_protocol::description::{Bitsandbytes, DType, FourBit, QuantType, Threshold};
use serde_json::json;

use super::TaskError;
use super::fields::Field;
use crate::models::ModelConfig;
use crate::text::prompt::{Entries, Json};

/// The dtypes that transformers may view the packed bytes as. None of them changes a result.
const STORAGES: [&str; 6] = ["uint8", "int8", "float16", "bfloat16", "float32", "float64"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Quantization {
    FourBit {
        quant_type: QuantType,
        double_quant: bool,
        /// `None` is the dtype that the model's configuration names, or else float32.
        compute_dtype: Option<DType>,
        /// `None` is bytes.
        storage: Option<&'static str>,
    },
    EightBit(Threshold),
}

/// A `quantization_config` that has passed the schema.
pub(super) struct QuantizationConfig {
    method: String,
    arguments: Entries,
}

impl QuantizationConfig {
    pub fn read(field: Field) -> Result<Self, TaskError> {
        let mut fields = field.fields()?;
        let method = fields.required("quant_method")?.non_empty_string()?;
        let arguments = fields.required("quant_kwargs")?.object()?;
        if arguments.iter().any(|(key, _)| key == "dequantize") {
            let why = "quantization_config.quant_kwargs cannot have dequantize";
            return Err(TaskError::invalid(why));
        }
        fields.refuse_unread().map(|()| Self { method, arguments })
    }

    /// `dtype` is the task's. Whatever else is asked for is unsupported, and never called invalid:
    /// stock leaves these values to transformers, whose verdict depends on the model and the card.
    pub fn resolve(self, dtype: Option<DType>) -> Result<Quantization, TaskError> {
        if self.method != "bitsandbytes" {
            return Err(unsupported("a method other than bitsandbytes"));
        }
        let mut arguments = Arguments { compute_dtype: dtype, ..Arguments::default() };
        for (key, value) in &self.arguments {
            arguments.set(key, value).ok_or_else(|| {
                unsupported(&format!("this {:.60}", key.escape_debug().to_string()))
                    .summarised("a setting in quantization_config is not supported")
            })?;
        }
        let Arguments { double_quant, compute_dtype, storage, threshold, .. } = arguments;
        let quant_type = arguments.quant_type.unwrap_or(QuantType::Fp4);
        match (arguments.in_4bit, arguments.in_8bit) {
            (true, false) => {
                Ok(Quantization::FourBit { quant_type, double_quant, compute_dtype, storage })
            }
            (false, true) => Ok(Quantization::EightBit(threshold.unwrap_or(Threshold::DEFAULT))),
            _ => Err(unsupported("both or neither of load_in_4bit and load_in_8bit")),
        }
    }
}

fn unsupported(what: &str) -> TaskError {
    TaskError::unsupported(format_args!("{what} in quantization_config"))
}

/// transformers checks those of both modes, whichever is chosen.
#[derive(Default)]
struct Arguments {
    in_4bit: bool,
    in_8bit: bool,
    quant_type: Option<QuantType>,
    double_quant: bool,
    compute_dtype: Option<DType>,
    storage: Option<&'static str>,
    threshold: Option<Threshold>,
}

impl Arguments {
    /// `None` for an argument that is not supported. transformers converts no type.
    fn set(&mut self, key: &str, value: &Json) -> Option<()> {
        match (key, value) {
            ("load_in_4bit", &Json::Bool(is_on)) => self.in_4bit = is_on,
            ("load_in_8bit", &Json::Bool(is_on)) => self.in_8bit = is_on,
            ("bnb_4bit_quant_type", Json::String(name)) => {
                let known = [QuantType::Nf4, QuantType::Fp4];
                self.quant_type = Some(known.into_iter().find(|it| it.name() == name)?);
            }
            ("bnb_4bit_use_double_quant", &Json::Bool(is_on)) => self.double_quant = is_on,
            ("bnb_4bit_compute_dtype", Json::String(name)) => {
                self.compute_dtype = Some(match name.strip_prefix("torch.").unwrap_or(name) {
                    "float32" | "float" => DType::Float32,
                    "float16" | "half" => DType::Float16,
                    "bfloat16" => DType::BFloat16,
                    _ => return None,
                });
            }
            ("bnb_4bit_quant_storage", Json::String(name)) => {
                let storage = STORAGES.into_iter().find(|it| it == name)?;
                self.storage = Some(storage).filter(|&it| it != "uint8");
            }
            ("llm_int8_threshold", &Json::Float(it)) => self.threshold = Some(Threshold::new(it)?),
            ("bnb_4bit_compute_dtype" | "bnb_4bit_quant_storage", Json::Null)
            | ("llm_int8_skip_modules", Json::Null)
            // The stock worker overrides these two.
            | ("llm_int8_enable_fp32_cpu_offload" | "llm_int8_has_fp16_weight", Json::Bool(_)) => {}
            _ => return None,
        }
        Some(())
    }
}

impl Quantization {
    /// What the network's heartbeats ask for.
    pub const NF4: Self = Self::FourBit {
        quant_type: QuantType::Nf4,
        double_quant: false,
        compute_dtype: Some(DType::BFloat16),
        storage: None,
    };
    pub const INT8: Self = Self::EightBit(Threshold::DEFAULT);

    pub(super) fn for_model(self, config: &ModelConfig) -> Bitsandbytes {
        match self {
            Self::FourBit { quant_type, double_quant, compute_dtype, storage: _ } => {
                let compute_dtype = compute_dtype.or(config.dtype).unwrap_or(DType::Float32);
                Bitsandbytes::FourBit(FourBit { quant_type, double_quant, compute_dtype })
            }
            Self::EightBit(threshold) => Bitsandbytes::EightBit(threshold),
        }
    }

    /// As a task spells it.
    pub fn to_json(self) -> serde_json::Value {
        let arguments = match self {
            Self::FourBit { quant_type, double_quant, compute_dtype, storage } => json!({
                "load_in_4bit": true,
                "bnb_4bit_quant_type": quant_type.name(),
                "bnb_4bit_compute_dtype": compute_dtype.map(|dtype| dtype.to_string()),
                "bnb_4bit_use_double_quant": double_quant,
                "bnb_4bit_quant_storage": storage,
            }),
            Self::EightBit(it) => json!({"load_in_8bit": true, "llm_int8_threshold": it.get()}),
        };
        json!({"quant_method": "bitsandbytes", "quant_kwargs": arguments})
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::super::TaskErrorKind::Execution;
    use super::super::tests::parse;
    use super::*;

    fn read(dtype: &str, mut arguments: Value) -> Result<Quantization, TaskError> {
        arguments.as_object_mut().unwrap().entry("load_in_4bit").or_insert(true.into());
        let config = json!({"quant_method": "bitsandbytes", "quant_kwargs": arguments});
        let task =
            parse(json!({"version": "3.7.1", "dtype": dtype, "quantization_config": config}));
        task.map(|task| task.quantization.unwrap())
    }

    #[test]
    fn what_a_task_leaves_out_gets_the_stock_workers_default() {
        let described = |dtype, arguments, declared: Option<&str>| {
            let json = json!({"model_type": "llama", "dtype": declared});
            let config = ModelConfig::from_json(json.as_object().unwrap()).unwrap();
            read(dtype, arguments).unwrap().for_model(&config).to_string()
        };
        assert_eq!(described("auto", json!({}), None), "fp4 computed in float32");
        assert_eq!(described("auto", json!({}), Some("bfloat16")), "fp4 computed in bfloat16");
        let null = json!({"bnb_4bit_compute_dtype": null, "llm_int8_threshold": 6.0});
        assert_eq!(described("float16", null, Some("bfloat16")), "fp4 computed in float16");
        let all = json!({
            "bnb_4bit_compute_dtype": "torch.half",
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": true,
        });
        assert_eq!(described("float32", all, None), "doubly quantised nf4 computed in float16");
        let int8 = json!({"load_in_4bit": false, "load_in_8bit": true});
        assert_eq!(described("auto", int8, None), "int8 with threshold 6.0");
    }

    #[test]
    fn the_built_in_settings_are_read_as_they_are_written() {
        for settings in [Quantization::NF4, Quantization::INT8] {
            let task =
                parse(json!({"version": "3.8.0", "quantization_config": settings.to_json()}));
            assert_eq!(task.unwrap().quantization, Some(settings));
        }
    }

    #[test]
    fn any_other_setting_is_named_as_unsupported_and_never_called_invalid() {
        for (key, value) in [
            ("load_in_8bit", json!(true)),
            ("load_in_4bit", json!(false)),
            ("load_in_4bit", json!(1)),
            ("llm_int8_threshold", json!(6)),
            ("llm_int8_threshold", json!(-1.0)),
            ("llm_int8_skip_modules", json!([])),
            ("bnb_4bit_quant_type", json!("NF4")),
            ("bnb_4bit_compute_dtype", json!("auto")),
            ("bnb_4bit_use_double_quant", json!("true")),
            ("bnb_4bit_quant_storage", json!("int32")),
            ("secret", json!(null)),
        ] {
            let error = read("auto", json!({key: value})).unwrap_err();
            assert!(error.kind == Execution && error.detail.contains(key), "{key}: {error}");
            assert!(!error.traceback().contains("secret"), "{error}");
        }
    }
}
