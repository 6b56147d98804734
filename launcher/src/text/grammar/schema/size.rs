//! How large a schema can become in llguidance, which copies what a `$ref` names and multiplies
//! choices out. Its own limits do not count those copies, and a short schema can make billions.

/// How much text counts as one subschema.
const BYTES_PER_SUBSCHEMA: usize = 64;

#[derive(Clone, Copy)]
pub struct ExpandedSize {
    pub subschemas: usize,
    choices: usize,
}

impl ExpandedSize {
    pub const ONE: Self = Self { subschemas: 1, choices: 1 };

    /// With a constant, a key or a pattern, which is copied along with its subschema.
    pub fn with_text(self, bytes: usize) -> Self {
        Self { subschemas: self.subschemas.saturating_add(bytes / BYTES_PER_SUBSCHEMA), ..self }
    }

    /// With a subschema for a part of the value.
    pub fn with_child(self, child: Self) -> Self {
        Self { subschemas: self.subschemas.saturating_add(child.subschemas), ..self }
    }

    pub fn all_of(self, other: Self) -> Self {
        let copies = |size: Self, of: Self| size.subschemas.saturating_mul(of.choices);
        Self {
            subschemas: copies(self, other).saturating_add(copies(other, self)),
            choices: self.choices.saturating_mul(other.choices),
        }
    }

    pub fn any_of(options: impl IntoIterator<Item = Self>) -> Self {
        let add = |sum: Self, option: Self| Self {
            choices: sum.choices.saturating_add(option.choices),
            ..sum.with_child(option)
        };
        options.into_iter().reduce(add).unwrap_or(Self::ONE)
    }
}
