//! Opens the models of the test cases, as a worker of the stock worker's release would.

use std::path::Path;

use crynux_protocol::description::DType;

use super::cases::{self, ParsedTask, TestCase, TestCases};
use super::native::ModelUnderTest;
use super::{Comparison, VerifyError, check_libraries, images};
use crate::crynux::release::{Release, Schema};
use crate::crynux::task::image_task::stock_pipeline_spec;
use crate::crynux::task::{ModelKey, Quantization, StockLlm, TaskError};
use crate::engine::OpenError;
use crate::imagegen::{ImageModel, PipelineConfig};
use crate::models::hub::{self, FetchScope};

/// What a model in a plain folder is allocated. Neither side looks at it.
const NO_COMMIT: &str = "0000000000000000000000000000000000000000";

/// Test cases with the same weights, dtype and quantisation, which so share their conditions.
pub(super) struct CaseGroup {
    pub model: ModelUnderTest,
    pub cases: Vec<TestCase>,
}

impl Comparison<'_> {
    pub(super) fn group(
        &self,
        tasks: TestCases,
        release: &'static Release,
    ) -> Result<Vec<CaseGroup>, VerifyError> {
        if self.hub.revision.is_some() && !release.loads_by_commit {
            return Err(VerifyError::Revision);
        }
        let given = match tasks {
            TestCases::BuiltIn { dtype, variant, quantization } => {
                return Ok(vec![self.built_in(dtype, variant, quantization, release)?]);
            }
            TestCases::Given(given) => given,
        };
        let mut groups: Vec<CaseGroup> = Vec::new();
        for case in given {
            let case = case.for_release(release)?;
            let model = match &case.task {
                ParsedTask::Text(task) => {
                    let (key, llm) = self.open(task.model_key())?;
                    ModelUnderTest::Llm(key, llm.into())
                }
                ParsedTask::Images(_) if !release.runs_unets => {
                    return Err(VerifyError::OtherPipelines);
                }
                ParsedTask::Images(task) => ModelUnderTest::ImageModel(
                    ImageModel::for_request(task, self.machine, self.plan, self.hub)
                        .map_err(TaskError::from)?
                        .into(),
                ),
            };
            match groups.iter_mut().find(|group| group.model.shares_conditions(&model)) {
                Some(group) => group.cases.push(case),
                None => groups.push(CaseGroup { model, cases: vec![case] }),
            }
        }
        Ok(groups)
    }

    /// The key that is returned has the commit, if the release loads by commit.
    fn open(&self, mut key: ModelKey) -> Result<(ModelKey, StockLlm), VerifyError> {
        check_libraries(&key, self.machine, self.engine)?;
        if key.release.loads_by_commit {
            let snapshot = hub::fetch(&key.name, FetchScope::Config, &key.hub_options(self.hub))
                .map_err(OpenError::from)?;
            let commit = snapshot.file_name().filter(|_| !Path::new(&key.name).is_dir());
            key.revision = Some(commit.map_or(NO_COMMIT.into(), |it| it.to_string_lossy().into()));
        }
        let llm = StockLlm::open(&key, self.machine, self.plan, self.hub)?;
        Ok((key, llm))
    }

    fn built_in(
        &self,
        dtype: Option<DType>,
        variant: Option<String>,
        quantization: Option<Quantization>,
        release: &'static Release,
    ) -> Result<CaseGroup, VerifyError> {
        let is_pipeline = hub::is_pipeline(self.model, self.hub).map_err(OpenError::from)?;
        if quantization.is_some() && (is_pipeline || release.schema != Schema::Strict) {
            return Err(VerifyError::Bitsandbytes);
        }
        if is_pipeline {
            if !release.runs_unets {
                return Err(VerifyError::OtherPipelines);
            }
            let config =
                PipelineConfig::fetch(&stock_pipeline_spec(self.model, variant, dtype), self.hub)?;
            let defaults = config.defaults();
            let image_model =
                ImageModel::open(&config, defaults.size, self.machine, self.plan, self.hub)?;
            let cases = images::built_in(&config.spec, &defaults)?;
            return Ok(CaseGroup { model: ModelUnderTest::ImageModel(image_model.into()), cases });
        } else if variant.is_some() {
            return Err(VerifyError::Variant);
        }
        let (key, llm) = self.open(ModelKey {
            name: self.model.into(),
            revision: None,
            dtype,
            quantization,
            release,
        })?;
        let cases = cases::built_in(&key, &llm)?;
        Ok(CaseGroup { model: ModelUnderTest::Llm(key, llm.into()), cases })
    }
}
