//! Checks `--context`, or chooses a context without it.

use crynux_protocol::description::Description;
use crynux_protocol::step::PAGE_TOKENS;

use super::cache::Concurrency;
use super::options::PlanOptions;
use super::placement::Placer;
use super::plan::PlanError;
use crate::models::MAX_POSITIONS;
use crate::util::search::largest;

/// Without `--context`, memory shortens the context no further than this.
const MIN_DEFAULT_CONTEXT: usize = 2048;
/// Agents commonly expect this context, so it is not given up for more rows.
const LONG_CONTEXT: usize = 131_072;

pub fn check_context(model: &Description, options: &PlanOptions) -> Result<(), PlanError> {
    let (Some(requested), learned) = (options.context, model.max_positions) else { return Ok(()) };
    if model.has_learned_positions && requested > learned {
        return Err(PlanError::ContextPastLearnedPositions { requested, learned });
    }
    if !(1..=MAX_POSITIONS).contains(&requested) {
        return Err(PlanError::ContextOutOfRange(requested));
    }
    match options.cache_tokens.filter(|&cache| cache < requested) {
        Some(cache) => Err(PlanError::CacheBelowContext { cache, context: requested }),
        None => Ok(()),
    }
}

/// The context that there would be with any amount of memory.
pub fn wanted_context(model: &Description, options: &PlanOptions) -> usize {
    options.context.unwrap_or(model.max_positions).min(options.cache_tokens.unwrap_or(usize::MAX))
}

/// The context that must fit for there to be a plan.
pub fn min_context(model: &Description, options: &PlanOptions) -> usize {
    let least = MIN_DEFAULT_CONTEXT.max(options.least_context);
    options.context.unwrap_or(wanted_context(model, options).min(least))
}

/// How much of a plan's `context` is worth shorter chunks to speculation. One that memory alone has
/// set is no number that users count on, so it may lose a tenth.
pub fn context_to_keep(model: &Description, options: &PlanOptions, context: usize) -> usize {
    let most = (context / 10 * 9).next_multiple_of(PAGE_TOKENS).min(context);
    match context {
        _ if context == wanted_context(model, options) => context,
        LONG_CONTEXT.. => most.max(LONG_CONTEXT),
        _ => most,
    }
}

/// A context that has to be shortened gives up at most a quarter more, for the states and window
/// pages of more rows.
pub fn choose_context(
    model: &Description,
    options: &PlanOptions,
    placer: &Placer,
) -> (usize, Concurrency) {
    let (wanted, least) = (wanted_context(model, options), Concurrency::least(options));
    let longest = placer.longest_context(wanted, least);
    if longest == wanted {
        return (wanted, least);
    }
    let floor = (longest / 4 * 3).next_multiple_of(PAGE_TOKENS).min(longest);
    let floor = if longest >= LONG_CONTEXT { floor.max(LONG_CONTEXT) } else { floor };
    let floor = floor.max(options.plain_context.min(longest));
    let preferred = placer.longest_context(longest, Concurrency::PREFERRED);
    let context = preferred.max(floor).max(min_context(model, options));
    let fits = |rows| placer.fits(context, Concurrency(rows));
    (context, Concurrency(largest(least.0, Concurrency::PREFERRED.0, fits)))
}
