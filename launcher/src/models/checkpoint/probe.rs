//! What a checkpoint stores, as far as the files at hand tell. Their faults are left to `locate`.

use std::cell::OnceCell;

use crynux_protocol::description::{Description, Part, TensorId, TensorSpec};

use super::header::{self, Header, Stored};
use super::weight_files::Listing;
use crate::models::families::{Names, Naming};

pub struct Survey<'a> {
    listing: Listing,
    /// One for each of the listing's files, read when it is first needed.
    headers: Vec<OnceCell<Option<Header>>>,
    model: &'a Description,
    naming: Naming<'a>,
}

impl<'a> Survey<'a> {
    pub fn new(model: &'a Description, names: &'a Names, listing: Listing) -> Self {
        let headers = listing.files.iter().map(|_| OnceCell::new()).collect();
        Self { listing, headers, model, naming: names.of(model) }
    }

    pub fn has_head_and_embedding(&self) -> bool {
        [Part::Embedding, Part::Head].into_iter().all(|part| {
            let tensor = TensorSpec { id: TensorId::weight(None, part), shape: vec![0] };
            self.stores(&tensor) == Some(true)
        })
    }

    /// The name of the first tensor of the vision tower that is surely not there.
    pub fn missing_from_tower(&self) -> Option<String> {
        let mut tower = self.model.tensors_with(0..0).into_iter();
        let missing = tower.find(|it| it.id.part == Part::Vision && self.stores(it) == Some(false));
        Some(self.naming.places(&missing?).swap_remove(0).name)
    }

    /// A matrix that every quantiser changes: a middle layer's last, since some spare the outer
    /// layers, the attention or the shared expert.
    pub fn typical_matrix(&self) -> Option<&Stored> {
        let middle = self.model.layers.len() / 2;
        let tensors = self.model.tensors_with(middle..middle + 1);
        let matrix = |part| tensors.iter().find(|it| it.id.part == part && !it.id.bias);
        let places = self.naming.places(matrix(Part::ExpertDown).or_else(|| matrix(Part::Down))?);
        places.iter().find_map(|place| self.header(self.owner(&place.name)?)?.get(&place.name))
    }

    /// An index is believed only until its file is there to be read.
    fn stores(&self, tensor: &TensorSpec) -> Option<bool> {
        if self.listing.owners.is_none() {
            self.header(0)?;
        }
        let is_in = |file, name| self.header(file).is_none_or(|header| header.contains_key(name));
        let places = self.naming.places(tensor);
        Some(places.iter().any(|it| self.owner(&it.name).is_some_and(|file| is_in(file, &it.name))))
    }

    fn owner(&self, name: &str) -> Option<usize> {
        self.listing.owners.as_ref().map_or(Some(0), |owners| owners.get(name).copied())
    }

    fn header(&self, file: usize) -> Option<&Header> {
        self.headers[file].get_or_init(|| header::read(&self.listing.files[file]).ok()).as_ref()
    }
}
