//! Multistep DPM-Solver and DPM-Solver++ (Lu et al., 2022), of orders 1 to 3, as ODE or SDE.

use crynux_protocol::diffusion::{DenoiseStep, Noise};

use super::noise_schedule::{self, Prediction, Spacing};
use super::{Schedule, ScheduleError, Settings};

/// The power that Karras et al. space their sigmas by.
const RHO: f64 = 7.0;

#[derive(Clone, Copy)]
struct Algorithm {
    /// As the `++` solvers do. The others estimate the noise.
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
/// Whether each is Heun's. The last three are other schedulers', found in models' configs.
const SOLVERS: [(&str, bool); 5] =
    [("midpoint", false), ("heun", true), ("logrho", false), ("bh1", false), ("bh2", false)];

/// Latents are `alpha * image + sigma * noise`, and `lambda` is the logarithm of their ratio.
#[derive(Clone, Copy)]
struct Level {
    alpha: f64,
    sigma: f64,
    lambda: f64,
}

/// A step's factors.
struct Expansion {
    kept: f64,
    /// On the estimate, and on its first and second differences.
    orders: [f64; 3],
    noise: f64,
}

pub fn schedule(settings: &Settings, steps: usize) -> Result<Schedule, ScheduleError> {
    let algorithm = settings.choice("algorithm_type", &ALGORITHMS)?;
    let is_heun = settings.choice("solver_type", &SOLVERS)?;
    let order = settings.count("solver_order", 1..=3, 2)?;
    let ends_clean =
        settings.choice("final_sigmas_type", &[("zero", true), ("sigma_min", false)])?;
    let prediction = Prediction::of(settings)?;
    let limit = settings.threshold()?;
    let is_learned =
        ["learned", "learned_range"].iter().any(|kind| settings.is("variance_type", kind));
    let of_noise = !algorithm.estimates_image;
    let refusals = [
        (settings.flag("use_beta_sigmas", false)?, "use_beta_sigmas"),
        (settings.flag("use_flow_sigmas", false)?, "use_flow_sigmas"),
        (is_learned, "a learned variance_type"),
        // Its last step would have no length but its rounding error.
        (settings.flag("use_lu_lambdas", false)? && !ends_clean, "use_lu_lambdas with sigma_min"),
        (of_noise && ends_clean, "final_sigmas_type zero unless algorithm_type ends in ++"),
        (of_noise && limit.is_some(), "thresholding unless algorithm_type ends in ++"),
        (of_noise && algorithm.is_stochastic && order == 3, "solver_order 3 with sde-dpmsolver"),
    ];
    if let Some((_, what)) = refusals.into_iter().find(|&(applies, _)| applies) {
        return Err(ScheduleError::Unsupported(what));
    }

    let trained = noise_schedule::sigmas(settings)?;
    let (timesteps, mut sigmas): (Vec<f64>, Vec<f64>) =
        stops(settings, &trained, steps)?.into_iter().unzip();
    sigmas.push(if ends_clean { 0.0 } else { trained[0] });
    let levels: Vec<Level> = sigmas.into_iter().map(Level::new).collect();
    let tapers = settings.flag("lower_order_final", true)? && timesteps.len() < 15;
    let ends_with_euler = settings.flag("euler_at_final", false)? || ends_clean;

    let stride = |(index, &timestep): (usize, &f64)| {
        let most = match timesteps.len() - index {
            left if tapers => left,
            1 if ends_with_euler => 1,
            _ => order,
        };
        let order = order.min(most).min(index + 1);
        let Level { alpha, sigma, .. } = levels[index];
        let expansion = algorithm.expand(levels[index], levels[index + 1]);
        DenoiseStep {
            timestep,
            input_scale: 1.0,
            estimate: if of_noise {
                prediction.noise(alpha, sigma)
            } else {
                prediction.image(alpha, sigma)
            },
            limit,
            kept: expansion.kept,
            from_estimates: expansion.on_estimates(&levels[index + 1 - order..=index + 1], is_heun),
            noise: algorithm
                .is_stochastic
                .then_some(Noise { factor: expansion.noise, is_float32: true }),
        }
    };
    Ok(Schedule { initial_sigma: 1.0, strides: timesteps.iter().enumerate().map(stride).collect() })
}

/// Each step's timestep and sigma.
fn stops(
    settings: &Settings,
    trained: &[f64],
    steps: usize,
) -> Result<Vec<(f64, f64)>, ScheduleError> {
    let spacing = Spacing::of(settings)?;
    let logs: Vec<f64> = trained.iter().map(|sigma| noise_schedule::narrow(sigma.ln())).collect();
    let last = trained.len() - 1;
    let least = settings.positive("sigma_min", trained[0])?;
    let most = settings.positive("sigma_max", trained[last])?;
    let sigmas: Vec<f64> = if settings.flag("use_karras_sigmas", false)? {
        let roots = noise_schedule::ramp(most.powf(1.0 / RHO), least.powf(1.0 / RHO), steps);
        roots.map(|root| root.powf(RHO)).collect()
    } else if settings.flag("use_lu_lambdas", false)? {
        noise_schedule::ramp(logs[last], logs[0], steps).map(f64::exp).collect()
    } else if settings.flag("use_exponential_sigmas", false)? {
        return Err(ScheduleError::Unsupported("use_exponential_sigmas"));
    } else {
        let least_lambda = settings.number("lambda_min_clipped", f64::NEG_INFINITY)?;
        let top = trained.len() - logs.iter().filter(|&&log| -log < least_lambda).count();
        let timesteps = spaced(spacing, top, trained.len(), steps).into_iter();
        return Ok(timesteps.map(|at| (at, noise_schedule::sigma_at(trained, at))).collect());
    };

    // diffusers cuts these timesteps' fractions off, so that a logarithm's last bit decides them.
    if settings.is("beta_schedule", "squaredcos_cap_v2") {
        return Err(ScheduleError::Unsupported(
            "beta_schedule squaredcos_cap_v2 with use_karras_sigmas or use_lu_lambdas",
        ));
    }
    let stop = |sigma: f64| {
        let log = sigma.ln();
        let low = logs.iter().rposition(|&other| other <= log).unwrap_or(0).min(last - 1);
        let timestep =
            low as f64 + ((log - logs[low]) / (logs[low + 1] - logs[low])).clamp(0.0, 1.0);
        (timestep.round_ties_even(), noise_schedule::narrow(sigma))
    };
    Ok(sigmas.into_iter().map(stop).collect())
}

/// Timesteps below `top`, of the `count` that were trained.
fn spaced(spacing: Spacing, top: usize, count: usize, steps: usize) -> Vec<f64> {
    match spacing {
        Spacing::Even => {
            let downwards = noise_schedule::ramp(0.0, top as f64 - 1.0, steps + 1).rev();
            downwards.take(steps).map(f64::round_ties_even).collect()
        }
        Spacing::Leading(offset) => {
            let stride = top / (steps + 1);
            (1..=steps).rev().map(|index| (index * stride) as f64 + offset as f64).collect()
        }
        Spacing::Trailing => noise_schedule::trailing(top, count as f64 / steps as f64),
    }
}

impl Level {
    fn new(ratio: f64) -> Self {
        let alpha = 1.0 / ratio.hypot(1.0);
        Self { alpha, sigma: ratio * alpha, lambda: -ratio.ln() }
    }
}

impl Algorithm {
    fn expand(self, from: Level, to: Level) -> Expansion {
        let h = to.lambda - from.lambda;
        let pace = if self.is_stochastic { 2.0 } else { 1.0 };
        let (scale, exponent) =
            if self.estimates_image { (to.alpha, -pace * h) } else { (pace * to.sigma, h) };
        let grown = exponent.exp_m1();
        let first = grown / exponent - 1.0;
        let mut second = first / exponent - 0.5;
        let (kept, variance) = match self {
            Self { estimates_image: false, .. } => (to.alpha / from.alpha, (2.0 * h).exp_m1()),
            Self { is_stochastic: false, .. } => (to.sigma / from.sigma, 0.0),
            _ => {
                // diffusers has the other sign on this half, and its images are the ones to match.
                second += 1.0;
                (to.sigma / from.sigma * (-h).exp(), -grown)
            }
        };
        let orders = [grown, first, second].map(|factor| -scale * factor);
        Expansion { kept, orders, noise: to.sigma * variance.sqrt() }
    }
}

impl Expansion {
    /// The factors on the estimates, newest first. `levels` are theirs, oldest first, then the goal.
    fn on_estimates(&self, levels: &[Level], is_heun: bool) -> Vec<f64> {
        let gaps: Vec<f64> =
            levels.windows(2).rev().map(|pair| pair[1].lambda - pair[0].lambda).collect();
        let [value, slope, bend] = self.orders;
        match gaps[..] {
            [h, before] => {
                let newer = (if is_heun { slope } else { value / 2.0 }) * h / before;
                vec![value + newer, -newer]
            }
            [h, before, earlier] => {
                let change = (slope * before + bend * h) / (before + earlier);
                let (newer, older) = ((slope + change) * h / before, change * h / earlier);
                vec![value + newer, -newer - older, older]
            }
            _ => vec![value],
        }
    }
}
