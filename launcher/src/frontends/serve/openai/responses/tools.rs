//! The API's kinds of tool. The model knows only functions, so it is shown each as one.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::frontends::serve::conversation;
use crate::frontends::serve::params::Params;
use crate::text::chat::Tool;
use crate::web::http::ApiError;

/// The name of the function that stands for a client's search for more tools.
pub const SEARCH: &str = "tool_search";
/// The one parameter of the function that stands for a custom tool.
pub const INPUT: &str = "input";

#[derive(Default)]
pub struct Toolset {
    offered: Vec<Tool>,
    /// By the names of the functions.
    origins: HashMap<String, Origin>,
}

/// A tool as its client knows it.
#[derive(Clone)]
pub struct Origin {
    pub kind: ToolKind,
    pub namespace: Option<String>,
    pub name: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ToolKind {
    Function,
    /// It takes free text.
    Custom,
    Search,
}

impl Toolset {
    /// Adds the list under `tools`, and returns the names of its functions.
    pub fn read(&mut self, params: &mut Params) -> Result<Vec<String>, ApiError> {
        Ok(params.each("tools", |tool| self.add(tool, None))?.concat())
    }

    pub fn take_offered(&mut self) -> Vec<Tool> {
        std::mem::take(&mut self.offered)
    }

    /// Its description goes before that of its first tool.
    fn add_namespace(&mut self, params: &mut Params) -> Result<Vec<String>, ApiError> {
        let (name, first) = (conversation::name(params, "name")?, self.offered.len());
        let functions = params.each("tools", |tool| self.add(tool, Some(&name)))?.concat();
        let description = params.optional::<String>("description", "a string")?;
        if let Some((tool, description)) = self.offered.get_mut(first).zip(description) {
            let own = tool.function["description"].as_str().unwrap_or_default();
            tool.function["description"] =
                format!("The {name} tools: {description}\n\n{own}").into();
        }
        Ok(functions)
    }

    /// A model may call a function that it was never offered.
    pub fn origin(&self, function: &str) -> Origin {
        let unknown =
            || Origin { kind: ToolKind::Function, namespace: None, name: function.into() };
        self.origins.get(function).cloned().unwrap_or_else(unknown)
    }

    fn add(
        &mut self,
        params: &mut Params,
        namespace: Option<&str>,
    ) -> Result<Vec<String>, ApiError> {
        let (kind, mut tool) = match params.required::<String>("type", "a string")?.as_str() {
            "function" => (ToolKind::Function, conversation::tool(params, "parameters")?),
            "custom" => (ToolKind::Custom, custom(params)?),
            "namespace" if namespace.is_none() => return self.add_namespace(params),
            SEARCH if params.value("execution").is_some_and(|it| it == "client") => {
                let description = params.optional("description", "a string")?;
                (
                    ToolKind::Search,
                    Tool::new(SEARCH.into(), description, params.value("parameters")),
                )
            }
            // Codex offers these unasked. Left out, they are simply never called.
            kind if kind.starts_with("web_search")
                || [SEARCH, "image_generation"].contains(&kind) =>
            {
                return Ok(Vec::new());
            }
            _ => return Err(params.unsupported("type", "must be function, custom or namespace")),
        };
        let origin =
            Origin { kind, namespace: namespace.map(Into::into), name: tool.name().into() };
        let function = function_name(namespace, &origin.name);
        if self.origins.insert(function.clone(), origin).is_none() {
            tool.function["name"] = function.as_str().into();
            self.offered.push(tool);
        }
        Ok(vec![function])
    }
}

/// Its grammar is shown to the model, and not enforced.
fn custom(params: &mut Params) -> Result<Tool, ApiError> {
    let grammar = params.object("format")?.and_then(|mut format| format.value("definition"));
    let description = match grammar.as_ref().and_then(Value::as_str) {
        Some(grammar) => format!("The tool's input, which must follow this grammar:\n{grammar}"),
        None => "The tool's input.".into(),
    };
    let input = json!({"type": "string", "description": description});
    let parameters = json!({"type": "object", "properties": {INPUT: input}, "required": [INPUT]});
    let name = conversation::name(params, "name")?;
    Ok(Tool::new(name, params.optional("description", "a string")?, Some(parameters)))
}

/// Reads the function that an item or a `tool_choice` names.
pub fn read_name(params: &mut Params) -> Result<String, ApiError> {
    let namespace: Option<String> = params.optional("namespace", "a string")?;
    Ok(function_name(namespace.as_deref(), &conversation::name(params, "name")?))
}

fn function_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.into(),
    }
}
