//! Whether a draft model's token ids mean what the model's do.

use crynux_protocol::job::Token;

use crate::text::prompt::Tokenizer;

/// Ordinary tokens that one side may lack. Tokenizers add a few at the end from size to size.
const MAX_UNSHARED_TOKENS: usize = 128;

#[derive(Debug, thiserror::Error)]
#[error("its tokens are not the model's: {0}; use a smaller model of the same family")]
pub struct OtherTokens(String);

/// Ordinary tokens must have the same bytes. Added ones, such as those of a chat template, may
/// differ: a draft of one is then merely wrong.
pub fn check_same_tokens(model: &Tokenizer, draft: &Tokenizer) -> Result<(), OtherTokens> {
    let (sizes, decoders) =
        ([model, draft].map(Tokenizer::id_limit), [model, draft].map(Tokenizer::byte_decoder));
    let is_ordinary = |id| !model.is_added(id) && !draft.is_added(id);
    let mut unshared = 0;
    for id in (0..sizes[0].max(sizes[1]) as Token).filter(|&id| is_ordinary(id)) {
        match (model.id_to_token(id), draft.id_to_token(id)) {
            (own, drafts) if own == drafts => {}
            (Some(_), Some(_)) => {
                let [own, drafts] = decoders.each_ref().map(|decoder| decoder.bytes(id));
                if own != drafts {
                    let [own, drafts] = [&own, &drafts].map(|it| String::from_utf8_lossy(it));
                    return Err(OtherTokens(format!("its token {id} is {drafts:?}, not {own:?}")));
                }
            }
            _ => unshared += 1,
        }
    }
    match unshared > MAX_UNSHARED_TOKENS {
        true => Err(OtherTokens(format!("it has {} tokens, not {}", sizes[1], sizes[0]))),
        false => Ok(()),
    }
}
