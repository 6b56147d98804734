//! Schedules against diffusers' own steps, with a stand-in for the UNet.

use std::fs;

use crynux_launch::imagegen::{SamplerKind, Schedule, schedule};
use crynux_protocol::diffusion::Clamp;
use serde_json::{Value, json};

use super::{fixtures, numbers};

fn limited(values: Vec<f64>, limit: Option<Clamp>) -> Vec<f64> {
    let (bound, divisor) = match limit {
        None => return values,
        Some(Clamp::Clip(bound)) => (bound, 1.0),
        Some(Clamp::Threshold { quantile, most }) => {
            let mut sizes: Vec<f64> = values.iter().map(|value| value.abs()).collect();
            sizes.sort_by(f64::total_cmp);
            let place = quantile * (sizes.len() - 1) as f64;
            let (low, high) = (sizes[place as usize], sizes[place.ceil() as usize]);
            let bound = (low + (high - low) * place.fract()).clamp(1.0, most);
            (bound, bound)
        }
    };
    values.iter().map(|value| value.clamp(-bound, bound) / divisor).collect()
}

fn walk(schedule: &Schedule, noise: &Value) -> Vec<f64> {
    let mut draws = noise.as_array().unwrap().iter().map(numbers);
    let mut latents = draws.next().unwrap();
    latents.iter_mut().for_each(|latent| *latent *= schedule.initial_sigma);
    let mut estimates = Vec::new();
    for step in &schedule.steps {
        let estimate = latents.iter().map(|latent| {
            let output = (latent * step.input_scale).tanh() / 2.0 + step.timestep / 4000.0;
            latent * step.estimate[0] + output * step.estimate[1]
        });
        estimates.insert(0, limited(estimate.collect(), step.limit));
        let noise = step.noise.map(|noise| (noise.factor, draws.next().unwrap()));
        for (index, latent) in latents.iter_mut().enumerate() {
            let terms = step.from_estimates.iter().zip(&estimates);
            *latent *= step.kept;
            *latent += terms.map(|(factor, estimate)| factor * estimate[index]).sum::<f64>();
            *latent += noise.as_ref().map_or(0.0, |(factor, draw)| factor * draw[index]);
        }
    }
    latents
}

fn size(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(0.0, f64::hypot)
}

/// Whether there was anything to compare.
fn compare(case: &Value, noise: &Value) -> Result<bool, String> {
    let method = match case["method"].as_str().unwrap() {
        "LCMScheduler" => SamplerKind::Lcm,
        "EulerAncestralDiscreteScheduler" => SamplerKind::EulerAncestral,
        _ => SamplerKind::DpmSolverMultistep,
    };
    let folder = fixtures().model(case["model"].as_str().unwrap());
    let steps = case["steps"].as_u64().unwrap() as usize;
    let ours = match (
        schedule(&folder, method, case["args"].as_object().unwrap(), steps),
        case.get("error"),
    ) {
        (Ok(ours), None) => ours,
        (Ok(_), Some(error)) => return Err(format!("accepted, despite {error}")),
        (Err(error), None) if !error.to_string().contains("does not support") => {
            return Err(error.to_string());
        }
        (Err(_), _) => return Ok(false),
    };
    let timesteps: Vec<f64> = ours.steps.iter().map(|step| step.timestep).collect();
    if timesteps != numbers(&case["timesteps"]) {
        return Err(format!("timesteps {timesteps:?}, not {}", case["timesteps"]));
    }
    let (ours, theirs) = (walk(&ours, noise), numbers(&case["latents"]));
    let distance = size(ours.iter().zip(&theirs).map(|(ours, theirs)| ours - theirs));
    let distance = distance / size(theirs.into_iter());
    // This curve's first sigma is 20,000, which costs diffusers' float32 most of its digits.
    let bound = if case["args"]["beta_schedule"] == "squaredcos_cap_v2" { 3e-3 } else { 1e-4 };
    if distance < bound { Ok(true) } else { Err(format!("off by {distance:e}")) }
}

#[test]
fn random_settings_step_as_in_diffusers_or_fail_as_there() {
    let expected = &fixtures().expected()["schedulers"];
    let cases = expected["cases"].as_array().unwrap();
    let (mut compared, mut faults) = (0, Vec::new());
    for case in cases {
        match compare(case, &expected["noise"]) {
            Ok(was_compared) => compared += usize::from(was_compared),
            Err(fault) => {
                let [model, method, args, steps] =
                    ["model", "method", "args", "steps"].map(|key| &case[key]);
                faults.push(format!("{model} {method} {args} {steps}: {fault}"));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(compared > cases.len() / 2, "only {compared} of {}", cases.len());
}

#[test]
fn a_config_that_python_wrote_is_read_and_bad_settings_are_named() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("scheduler")).unwrap();
    let config =
        r#"{"lambda_min_clipped": -Infinity, "variance_type": null, "solver_type": "bh2"}"#;
    fs::write(folder.path().join("scheduler/scheduler_config.json"), config).unwrap();
    let with = |args: Value| {
        schedule(folder.path(), SamplerKind::DpmSolverMultistep, args.as_object().unwrap(), 4)
    };
    assert_eq!(with(json!({"solver_order": null})).unwrap().steps[0].timestep, 999.0);
    for (name, value) in [
        ("solver_order", json!(0)),
        ("num_train_timesteps", json!(1_u64 << 40)),
        ("beta_schedule", json!("sigmoid")),
        ("prediction_type", json!("flow_prediction")),
        ("variance_type", json!("learned")),
    ] {
        let error = with(json!({name: value})).unwrap_err().to_string();
        assert!(error.contains(name), "{error}");
    }
}
