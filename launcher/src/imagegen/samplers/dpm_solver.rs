//! Multistep DPM-Solver and DPM-Solver++ (Lu et al., 2022), of orders 1 to 3, as ODE or SDE.

use crynux_protocol::diffusion::{DenoiseStep, Noise};

use super::noise_schedule::{self, PredictionType, TimestepSpacing};
use super::{Schedule, ScheduleError, SchedulerConfig};

/// The power that Karras et al. space their sigmas by.
const RHO: f64 = 7.0;

#[derive(Clone, Copy)]
struct Algorithm {
    /// Whether it estimates the image, as the `++` solvers do. The others estimate the noise.
    estimates_image: bool,
    is_stochastic: bool,
}

const ALGORITHMS: [(&str, Algorithm); 5] = [
    ("dpmsolver++", Algorithm { estimates_image: true, is_stochastic: false }),
    ("sde-dpmsolver++", Algorithm { estimates_image: true, is_stochastic: true }),
    ("dpmsolver", Algorithm { estimates_image: false, is_stochastic: false }),
    ("sde-dpmsolver", Algorithm { estimates_image: false, is_stochastic: true }),
    ("deis", Algorithm { estimates_image: true, is_stochastic: false }),
];
/// Each `solver_type`, and whether it is Heun's. The last three belong to other schedulers, but
/// occur in models' configs.
const SOLVERS: [(&str, bool); 5] =
    [("midpoint", false), ("heun", true), ("logrho", false), ("bh1", false), ("bh2", false)];

/// Latents are `alpha * image + sigma * noise`, and `lambda` is the logarithm of their ratio.
#[derive(Clone, Copy)]
struct NoisePoint {
    alpha: f64,
    sigma: f64,
    lambda: f64,
}

struct StepCoefficients {
    kept: f64,
    /// The factors on the estimate, and on its first and second differences.
    orders: [f64; 3],
    noise: f64,
}

pub fn schedule(config: &SchedulerConfig, steps: usize) -> Result<Schedule, ScheduleError> {
    let algorithm = config.choice("algorithm_type", &ALGORITHMS)?;
    let is_heun = config.choice("solver_type", &SOLVERS)?;
    let order = config.count("solver_order", 1..=3, 2)?;
    let ends_at_zero =
        config.choice("final_sigmas_type", &[("zero", true), ("sigma_min", false)])?;
    let prediction = PredictionType::of(config)?;
    let limit = config.threshold()?;
    let is_learned =
        ["learned", "learned_range"].iter().any(|kind| config.is("variance_type", kind));
    let estimates_noise = !algorithm.estimates_image;
    let unsupported = [
        (config.flag("use_beta_sigmas", false)?, "use_beta_sigmas"),
        (config.flag("use_flow_sigmas", false)?, "use_flow_sigmas"),
        (is_learned, "a learned variance_type"),
        // The last step's length would be only a rounding error.
        (config.flag("use_lu_lambdas", false)? && !ends_at_zero, "use_lu_lambdas with sigma_min"),
        (
            estimates_noise && ends_at_zero,
            "final_sigmas_type zero unless algorithm_type ends in ++",
        ),
        (estimates_noise && limit.is_some(), "thresholding unless algorithm_type ends in ++"),
        (
            estimates_noise && algorithm.is_stochastic && order == 3,
            "solver_order 3 with sde-dpmsolver",
        ),
    ];
    if let Some((_, what)) = unsupported.into_iter().find(|&(applies, _)| applies) {
        return Err(ScheduleError::Unsupported(what));
    }

    let train_sigmas = noise_schedule::sigmas(config)?;
    let (timesteps, mut sigmas): (Vec<f64>, Vec<f64>) =
        timesteps_and_sigmas(config, &train_sigmas, steps)?.into_iter().unzip();
    sigmas.push(if ends_at_zero { 0.0 } else { train_sigmas[0] });
    let points: Vec<NoisePoint> = sigmas.into_iter().map(NoisePoint::new).collect();
    let lower_order_final = config.flag("lower_order_final", true)? && timesteps.len() < 15;
    let ends_with_euler = config.flag("euler_at_final", false)? || ends_at_zero;

    let step = |(index, &timestep): (usize, &f64)| {
        let max_order = match timesteps.len() - index {
            left if lower_order_final => left,
            1 if ends_with_euler => 1,
            _ => order,
        };
        let order = order.min(max_order).min(index + 1);
        let NoisePoint { alpha, sigma, .. } = points[index];
        let coefficients = algorithm.coefficients(points[index], points[index + 1]);
        DenoiseStep {
            timestep,
            input_scale: 1.0,
            estimate: if estimates_noise {
                prediction.noise(alpha, sigma)
            } else {
                prediction.image(alpha, sigma)
            },
            limit,
            kept: coefficients.kept,
            from_estimates: coefficients
                .on_estimates(&points[index + 1 - order..=index + 1], is_heun),
            noise: algorithm
                .is_stochastic
                .then_some(Noise { factor: coefficients.noise, is_float32: true }),
        }
    };
    Ok(Schedule { initial_sigma: 1.0, steps: timesteps.iter().enumerate().map(step).collect() })
}

fn timesteps_and_sigmas(
    config: &SchedulerConfig,
    train_sigmas: &[f64],
    steps: usize,
) -> Result<Vec<(f64, f64)>, ScheduleError> {
    let spacing = TimestepSpacing::of(config)?;
    let logs: Vec<f64> =
        train_sigmas.iter().map(|sigma| noise_schedule::round_to_f32(sigma.ln())).collect();
    let last = train_sigmas.len() - 1;
    let sigma_min = config.positive("sigma_min", train_sigmas[0])?;
    let sigma_max = config.positive("sigma_max", train_sigmas[last])?;
    let sigmas: Vec<f64> = if config.flag("use_karras_sigmas", false)? {
        let roots =
            noise_schedule::linspace(sigma_max.powf(1.0 / RHO), sigma_min.powf(1.0 / RHO), steps);
        roots.map(|root| root.powf(RHO)).collect()
    } else if config.flag("use_lu_lambdas", false)? {
        noise_schedule::linspace(logs[last], logs[0], steps).map(f64::exp).collect()
    } else if config.flag("use_exponential_sigmas", false)? {
        return Err(ScheduleError::Unsupported("use_exponential_sigmas"));
    } else {
        let lambda_min = config.number("lambda_min_clipped", f64::NEG_INFINITY)?;
        let top = train_sigmas.len() - logs.iter().filter(|&&log| -log < lambda_min).count();
        let timesteps = spaced_timesteps(spacing, top, train_sigmas.len(), steps).into_iter();
        return Ok(timesteps.map(|at| (at, noise_schedule::sigma_at(train_sigmas, at))).collect());
    };

    // diffusers truncates these timesteps, so that a logarithm's last bit decides them.
    if config.is("beta_schedule", "squaredcos_cap_v2") {
        return Err(ScheduleError::Unsupported(
            "beta_schedule squaredcos_cap_v2 with use_karras_sigmas or use_lu_lambdas",
        ));
    }
    let timestep_and_sigma = |sigma: f64| {
        let log = sigma.ln();
        let low = logs.iter().rposition(|&other| other <= log).unwrap_or(0).min(last - 1);
        let timestep =
            low as f64 + ((log - logs[low]) / (logs[low + 1] - logs[low])).clamp(0.0, 1.0);
        (timestep.round_ties_even(), noise_schedule::round_to_f32(sigma))
    };
    Ok(sigmas.into_iter().map(timestep_and_sigma).collect())
}

/// Timesteps below `top`, of the `count` that were trained.
fn spaced_timesteps(spacing: TimestepSpacing, top: usize, count: usize, steps: usize) -> Vec<f64> {
    match spacing {
        TimestepSpacing::Linspace => {
            let downwards = noise_schedule::linspace(0.0, top as f64 - 1.0, steps + 1).rev();
            downwards.take(steps).map(f64::round_ties_even).collect()
        }
        TimestepSpacing::Leading(offset) => {
            let step_ratio = top / (steps + 1);
            (1..=steps).rev().map(|index| (index * step_ratio) as f64 + offset as f64).collect()
        }
        TimestepSpacing::Trailing => noise_schedule::trailing(top, count as f64 / steps as f64),
    }
}

impl NoisePoint {
    fn new(ratio: f64) -> Self {
        let alpha = 1.0 / ratio.hypot(1.0);
        Self { alpha, sigma: ratio * alpha, lambda: -ratio.ln() }
    }
}

impl Algorithm {
    fn coefficients(self, from: NoisePoint, to: NoisePoint) -> StepCoefficients {
        let h = to.lambda - from.lambda;
        let rate = if self.is_stochastic { 2.0 } else { 1.0 };
        let (scale, exponent) =
            if self.estimates_image { (to.alpha, -rate * h) } else { (rate * to.sigma, h) };
        let expm1 = exponent.exp_m1();
        let first = expm1 / exponent - 1.0;
        let mut second = first / exponent - 0.5;
        let (kept, variance) = match self {
            Self { estimates_image: false, .. } => (to.alpha / from.alpha, (2.0 * h).exp_m1()),
            Self { is_stochastic: false, .. } => (to.sigma / from.sigma, 0.0),
            _ => {
                // diffusers has the other sign on this half, and its images are the ones to match.
                second += 1.0;
                (to.sigma / from.sigma * (-h).exp(), -expm1)
            }
        };
        let orders = [expm1, first, second].map(|factor| -scale * factor);
        StepCoefficients { kept, orders, noise: to.sigma * variance.sqrt() }
    }
}

impl StepCoefficients {
    /// The factors on the estimates, newest first. `points` are the estimates' points, oldest
    /// first, and then the step's target.
    fn on_estimates(&self, points: &[NoisePoint], is_heun: bool) -> Vec<f64> {
        let gaps: Vec<f64> =
            points.windows(2).rev().map(|pair| pair[1].lambda - pair[0].lambda).collect();
        let [value, slope, curvature] = self.orders;
        match gaps[..] {
            [h, before] => {
                let newer = (if is_heun { slope } else { value / 2.0 }) * h / before;
                vec![value + newer, -newer]
            }
            [h, before, earlier] => {
                let change = (slope * before + curvature * h) / (before + earlier);
                let (newer, older) = ((slope + change) * h / before, change * h / earlier);
                vec![value + newer, -newer - older, older]
            }
            _ => vec![value],
        }
    }
}
