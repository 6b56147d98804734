//! The events of a streamed response.

use serde_json::{Value, json};

use super::Responses;
use super::output::{Item, ItemKind};
use super::tools::{INPUT, ToolKind};
use crate::frontends::serve::generation::{BlockEvent, EventStream, Metadata, Reply};

/// The names of the events that carry one kind of item's text.
struct TextEvents {
    /// What stands before `.delta` and `.done`.
    text: &'static str,
    /// The key of the whole text.
    key: &'static str,
    /// If the text is in a part, what stands before `.added` and `.done`, and the key of its index.
    part: Option<(&'static str, &'static str)>,
}

impl TextEvents {
    fn of(item: &Item) -> Option<Self> {
        let content = Some(("content_part", "content_index"));
        let summary = Some(("reasoning_summary_part", "summary_index"));
        let (text, key, part) = match &item.kind {
            ItemKind::Message => ("output_text", "text", content),
            ItemKind::Reasoning => ("reasoning_text", "text", content),
            ItemKind::Summary => ("reasoning_summary_text", "text", summary),
            ItemKind::Call(origin) => match origin.kind {
                ToolKind::Function => ("function_call_arguments", "arguments", None),
                ToolKind::Custom => ("custom_tool_call_input", INPUT, None),
                ToolKind::Search => return None,
            },
        };
        Some(Self { text, key, part })
    }
}

impl Responses {
    pub(super) fn send_start(&mut self, metadata: &Metadata, stream: &mut EventStream) {
        let response = self.response(metadata, "in_progress");
        self.send("created", json!({"response": response}), stream);
        self.send_response(response, stream);
    }

    /// The event is named by the response's status.
    pub(super) fn send_response(&mut self, response: Value, stream: &mut EventStream) {
        let status = response["status"].as_str().unwrap_or_default().to_owned();
        self.send(&status, json!({"response": response}), stream);
    }

    pub(super) fn send_block_event(
        &mut self,
        metadata: &Metadata,
        reply: &Reply,
        event: BlockEvent,
        stream: &mut EventStream,
    ) {
        let index = event.block();
        let item = self.item(metadata, reply, index);
        let item_event = |item| json!({"output_index": index, "item": item});
        if let BlockEvent::Opened(_) = event {
            self.send("output_item.added", item_event(item.started()), stream);
        }
        for (name, mut data) in text_events(&item, &event) {
            data["item_id"] = item.id.as_str().into();
            data["output_index"] = index.into();
            self.send(&name, data, stream);
        }
        if let BlockEvent::Closed(_) = event {
            self.send("output_item.done", item_event(item.finished()), stream);
        }
    }

    fn send(&mut self, name: &str, mut data: Value, stream: &mut EventStream) {
        data["type"] = format!("response.{name}").into();
        data["sequence_number"] = self.events.into();
        self.events += 1;
        stream.typed(&data);
    }
}

/// The names and data of the events within an item.
fn text_events(item: &Item, event: &BlockEvent) -> Vec<(String, Value)> {
    let Some(names) = TextEvents::of(item) else { return Vec::new() };
    let with_index = |mut data: Value| {
        names.part.into_iter().for_each(|(_, key)| data[key] = 0.into());
        data
    };
    let text = |step, key: &str, text: &str| {
        let mut data = with_index(json!({key: text}));
        if let ItemKind::Message = item.kind {
            data["logprobs"] = json!([]);
        }
        Some((format!("{}.{step}", names.text), data))
    };
    let part = |step, text| {
        let (name, _) = names.part?;
        Some((format!("{name}.{step}"), with_index(json!({"part": item.part(text)}))))
    };
    // A custom tool's input is a string inside the model's JSON, and is known only at its end.
    let is_custom = names.key == INPUT;
    let events = match event {
        BlockEvent::Opened(_) => [part("added", ""), None],
        BlockEvent::Extended(..) if is_custom => [None, None],
        BlockEvent::Extended(_, piece) => [text("delta", "delta", piece), None],
        BlockEvent::Closed(_) if is_custom => {
            let finished = item.finished();
            let input = finished[INPUT].as_str().unwrap_or_default();
            [text("delta", "delta", input), text("done", INPUT, input)]
        }
        BlockEvent::Closed(_) => [text("done", names.key, item.text), part("done", item.text)],
    };
    events.into_iter().flatten().collect()
}
