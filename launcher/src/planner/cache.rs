//! Sizes the cache: the least that a context needs, and how further memory is shared out.

use std::iter::{once, successors};

use crynux_protocol::description::{Description, Layer};
use crynux_protocol::draft::Speculation;
use crynux_protocol::plan::{KvCache, Paging, PerPool, Pool};
use crynux_protocol::step::PAGE_TOKENS;

use super::cost::CacheSize;
use super::options::PlanOptions;
use crate::util::search::largest;

/// The default on cards, which is halved down to the least where a model only then fits.
const CHUNK_TOKENS_ON_CARDS: usize = 2048;
const LEAST_CHUNK_TOKENS_ON_CARDS: usize = 512;
const MAX_STATES: usize = 192;
/// The most whole contexts in a contiguous cache.
const MAX_CONTIGUOUS_CONTEXTS: usize = 16;
const MAX_PAGED_CONTEXTS_ON_CARDS: usize = 128;
const MAX_PAGED_CONTEXTS_ON_CPU: usize = 16;
/// The pools' shares of the cache's memory, in twelfths. [`Pool::Pages`] has the rest.
const WINDOW_SHARE: u64 = 4;
const STATES_SHARE: u64 = 3;
const ALL_SHARES: u64 = 12;

/// How many rows the pools beside [`Pool::Pages`] must serve. Each has a state, and half of them
/// have window pages at a time.
#[derive(Clone, Copy)]
pub struct Concurrency(pub usize);

impl Concurrency {
    /// What a plan has, unless the model fits only with [`Self::FEW`].
    const USUAL: Self = Self(16);
    const FEW: Self = Self(4);
    /// What a context that is shortened anyway leaves room for, if it can.
    pub const PREFERRED: Self = Self(64);

    pub fn least(options: &PlanOptions) -> Self {
        if options.has_few_rows { Self::FEW } else { Self::USUAL }
    }
}

/// The options to try in turn: as they were given, with ever shorter chunks, and then with room for
/// fewer rows. Those take less memory and change no result. Speculation that nobody asked for is not
/// worth fewer rows.
pub fn with_less_memory(options: &PlanOptions, is_cuda: bool) -> Vec<PlanOptions> {
    let may_shorten = is_cuda && options.chunk_tokens.is_none();
    let halves = successors(Some(CHUNK_TOKENS_ON_CARDS / 2), |tokens| Some(tokens / 2));
    let shorter = halves.take_while(|&tokens| may_shorten && tokens >= LEAST_CHUNK_TOKENS_ON_CARDS);
    let chunks = once(options.chunk_tokens).chain(shorter.map(Some));
    let mut all =
        Vec::from_iter(chunks.map(|chunk_tokens| PlanOptions { chunk_tokens, ..options.clone() }));
    if options.speculation() == Speculation::Off || options.draft.is_some() {
        let shortest = all.last().cloned();
        all.extend(shortest.map(|shortest| PlanOptions { has_few_rows: true, ..shortest }));
    }
    all
}

/// The rules for one model's cache on one group of ranks.
pub struct CacheRules<'a> {
    pub model: &'a Description,
    pub options: &'a PlanOptions,
    pub is_cuda: bool,
    pub is_pipelined: bool,
    pub context: usize,
}

impl CacheRules<'_> {
    pub fn least(&self, concurrency: Concurrency) -> CacheSize {
        match self.options.numerics().kv_cache() {
            KvCache::Contiguous => CacheSize::Contiguous { tokens: self.context },
            KvCache::Paged => CacheSize::Paged(self.least_paging(concurrency)),
        }
    }

    /// The largest cache that `fits`, from the `least`, which must. `block_bytes` is over all
    /// ranks.
    pub fn largest(
        &self,
        least: CacheSize,
        block_bytes: impl Fn(&Paging, Pool) -> u64,
        fits: impl Fn(CacheSize) -> bool,
    ) -> CacheSize {
        let cap = self.options.cache_tokens.unwrap_or(usize::MAX);
        match least {
            CacheSize::Contiguous { tokens } => {
                let most = cap.min(MAX_CONTIGUOUS_CONTEXTS * tokens);
                let fits = |tokens| fits(CacheSize::Contiguous { tokens });
                CacheSize::Contiguous { tokens: largest(tokens, most, fits) }
            }
            CacheSize::Paged(least) => {
                let block_bytes = PerPool::from_fn(|pool| block_bytes(&least, pool));
                let fits = |blocks| fits(CacheSize::Paged(Paging { blocks, ..least }));
                let blocks = self.share_memory(least.blocks, block_bytes, fits);
                let (pages, cap) = (self.page_capacity(blocks), cap.div_ceil(PAGE_TOKENS));
                let floor = self.least_paging(Concurrency::least(self.options)).blocks;
                let capped = |pool| (blocks[pool] * cap.min(pages) / pages).max(floor[pool]);
                CacheSize::Paged(Paging { blocks: PerPool::from_fn(capped), ..least })
            }
        }
    }

    pub fn token_capacity(&self, cache: &CacheSize) -> usize {
        match cache {
            CacheSize::Contiguous { tokens } => *tokens,
            CacheSize::Paged(paging) => self.page_capacity(paging.blocks) * PAGE_TOKENS,
        }
    }

    /// Where every layer has a window, a context fits in fewer pages than it has positions for.
    fn page_capacity(&self, blocks: PerPool<usize>) -> usize {
        match blocks[Pool::Pages] {
            0 => blocks[Pool::WindowPages].max(self.context_pages()),
            pages => pages,
        }
    }

    fn context_pages(&self) -> usize {
        self.context.div_ceil(PAGE_TOKENS)
    }

    fn least_paging(&self, Concurrency(rows): Concurrency) -> Paging {
        let (layers, pages) = (&self.model.layers, self.context_pages());
        let mut paging = Paging {
            dtype: self.options.kv_cache,
            blocks: PerPool::default(),
            window: layers.iter().filter_map(Layer::window).max(),
            chunk_tokens: self.chunk_tokens().div_ceil(PAGE_TOKENS).min(pages) * PAGE_TOKENS,
            prefix_cache: !self.options.no_prefix_cache,
        };
        if paging.window.is_some_and(|window| window >= self.context)
            || paging.window_pages_per_row() >= pages
        {
            paging.window = None;
        }
        // One of the rows runs its prompt.
        let window_pages =
            (rows / 2 - 1) * paging.window_pages_per_row() + paging.window_pages_in_prefill();
        let of_drafter = self.options.drafter.iter().flat_map(|drafter| &drafter.layers);
        let of_drafter = of_drafter.map(|layer| paging.of_drafter().pool_of(layer));
        let used = layers.iter().map(|layer| paging.pool_of(layer)).chain(of_drafter);
        let blocks = PerPool::from_fn(|pool| match pool {
            _ if used.clone().all(|other| other != pool) => 0,
            Pool::Pages => pages,
            Pool::WindowPages => window_pages.min(pages),
            Pool::States => rows,
        });
        Paging { blocks, ..paging }
    }

    fn chunk_tokens(&self) -> usize {
        // Each chunk reads all the experts in host memory, so those are worth long ones.
        let is_pipelined = self.is_pipelined && self.options.experts_in_host == 0;
        let wanted = self.options.chunk_tokens.unwrap_or(match (self.is_cuda, is_pipelined) {
            (true, false) => CHUNK_TOKENS_ON_CARDS,
            // Stages work at once only on different chunks.
            (true, true) => LEAST_CHUNK_TOKENS_ON_CARDS,
            (false, _) => 256,
        });
        // A chunk starts on a page, and a picture anywhere in that.
        wanted.max(self.model.whole_picture_tokens().map_or(0, |tokens| tokens + PAGE_TOKENS - 1))
    }

    /// Grows the pools together, each by its share and within its limits.
    fn share_memory(
        &self,
        least: PerPool<usize>,
        block_bytes: PerPool<u64>,
        fits: impl Fn(PerPool<usize>) -> bool,
    ) -> PerPool<usize> {
        let contexts =
            if self.is_cuda { MAX_PAGED_CONTEXTS_ON_CARDS } else { MAX_PAGED_CONTEXTS_ON_CPU };
        let most = PerPool::from_fn(|pool| match pool {
            _ if least[pool] == 0 => 0,
            Pool::States => MAX_STATES,
            Pool::Pages | Pool::WindowPages => contexts * self.context_pages(),
        });
        let if_exists = |pool, share| if least[pool] > 0 { share } else { 0 };
        let [window, states] =
            [if_exists(Pool::WindowPages, WINDOW_SHARE), if_exists(Pool::States, STATES_SHARE)];
        let shares = PerPool([ALL_SHARES - window - states, window, states]);
        let blocks_at = |share_bytes: usize| {
            PerPool::from_fn(|pool| {
                let blocks = (share_bytes as u64 * shares[pool]).checked_div(block_bytes[pool]);
                (blocks.unwrap_or(0) as usize).clamp(least[pool], most[pool])
            })
        };
        // No machine has this much, and it leaves room for the sums of the memory model.
        let max_share_bytes = 1 << 52;
        let mut blocks = blocks_at(largest(0, max_share_bytes, |bytes| fits(blocks_at(bytes))));
        // The pool that no longer fitted may have larger blocks than another, or other ranks.
        for pool in Pool::ALL {
            let with = |count| PerPool::from_fn(|it| if it == pool { count } else { blocks[it] });
            blocks = with(largest(blocks[pool], most[pool], |count| fits(with(count))));
        }
        blocks
    }
}
