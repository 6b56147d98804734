//! Tests of templates against results recorded from transformers and Python.

use std::fs;
use std::path::Path;

use chrono::NaiveDateTime;
use serde_json::{Value, json};

use super::*;
use crate::text::prompt::JsonObject;

fn render(source: &str) -> Result<String, TemplateError> {
    let variables =
        json!({"x": {"items": [1e-5, 1e16, 2.0, null, true], "<é>": "it's\u{a0}\u{7f}\n"}});
    let now = "2025-03-07T12:00:00.5".parse().unwrap();
    ChatTemplate::compile(source)?.render(variables.as_object().unwrap(), now)
}

#[test]
#[ignore = "needs ../shared"]
fn real_templates_render_as_recorded() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/chat-templates");
    let cases = fs::read_to_string(folder.join("cases.jsonl")).expect("../shared has the data");
    assert_eq!(cases.lines().count(), 120);
    for line in cases.lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let name = format!("{} {}", case["template"], case["case"]);
        let mut variables: JsonObject = ["messages", "tools", "documents"]
            .into_iter()
            .map(|key| (key.into(), case[key].clone()))
            .collect();
        for key in ["special_tokens", "template_args"] {
            variables.extend(case[key].as_object().unwrap().clone());
        }
        let source = fs::read_to_string(folder.join(case["template"].as_str().unwrap())).unwrap();
        let now: NaiveDateTime = case["now"].as_str().unwrap().parse().unwrap();
        match (
            ChatTemplate::compile(&source).expect(&name).render(&variables, now),
            case["error_type"].as_str(),
        ) {
            (Ok(text), None) => assert_eq!(text, case["expected"].as_str().unwrap(), "{name}"),
            (Err(TemplateError::Raised { message, .. }), Some("TemplateError")) => {
                assert_eq!(message.as_deref(), case["error"].as_str(), "{name}");
            }
            (Err(TemplateError::Type { .. }), Some("TypeError")) => {}
            (outcome, expected) => panic!("{name}: got {outcome:?}, expected error {expected:?}"),
        }
    }
}

#[test]
fn values_and_methods_act_as_in_python() {
    let cases = [
        ("{{ x }}", r#"{'items': [1e-05, 1e+16, 2.0, None, True], '<é>': "it's\xa0\x7f\n"}"#),
        (
            "{{ x|tojson }}",
            "{\"items\": [1e-05, 1e+16, 2.0, null, true], \"<é>\": \"it's\u{a0}\u{7f}\\n\"}",
        ),
        (
            "{{ {'é': [], 'a': [1]}|tojson(true, indent=1, sort_keys=true) }}",
            "{\n \"a\": [\n  1\n ],\n \"\\u00e9\": []\n}",
        ),
        ("{{ {1: 2, 'a': 3}|tojson(separators=(',', ':')) }}", r#"{"1":2,"a":3}"#),
        ("{{ 1e-5 ~ '~' ~ x['items'][:1] ~ 2 * 3 + '!' if true else 1 ~ 2 }}", "1e-05~[1e-05]6!"),
        ("{% set y = 1 ~ (2 ~ 3)|length ~ missing -%} {{ y }}", "12"),
        ("{{ x['items']|join('|') }}", "1e-05|1e+16|2.0|None|True"),
        ("{% for key, _ in x.items() if key != 'in' %}{{ key }}{% endfor %}", "items<é>"),
        ("{% for n in(1, 2) %}{{ n }}{% endfor %}{{ x.get('a', 3) }}", "123"),
        ("{{ '\u{1c} a\u{1f}'|trim }}{{ '\u{1c}b '.lstrip() }}{{ 'xcx'.strip('x') }}", "ab c"),
        (
            "{{ ' a  b c '.split(none, 1) }}{{ 'a,b,c'.rsplit(',', maxsplit=1) }}",
            "['a', 'b c ']['a,b', 'c']",
        ),
        ("{{ 'a\\r\\nb\u{2028}c\\n'.splitlines() }}{{ 'a_b c'.title() }}", "['a', 'b', 'c']A_B C"),
        (
            "{{ [none is iterable, 'a' is sequence, x is sequence, 1 is sequence] }}",
            "[False, True, True, False]",
        ),
        ("{{ ['a', none]|upper }}{{ missing|upper }}{{ 'é'|upper }}", "['A', NONE]É"),
        ("{{ strftime_now('%d %b %Y %-m %f%z %%z') }}", "07 Mar 2025 3 500000 %z"),
        ("a\r\n  {%- generation %}\r\nb\r\n  {% endgeneration -%} c\n", "ab\nc"),
        ("{# {{ ' #}{% raw %}{{ a ~ b }}{% endraw %}{{ '\\'}} ~' }}", "{{ a ~ b }}'}} ~"),
        ("{% for n in range(9) %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
    ];
    for (source, expected) in cases {
        assert_eq!(render(source).as_deref(), Ok(expected), "{source}");
    }
}

#[test]
fn errors_give_the_line_and_never_the_conversation() {
    assert_eq!(render("\n{% for é in"), Err(TemplateError::Syntax { line: 2 }));
    assert_eq!(render("\n\n{% for a in none %}{% endfor %}"), Err(TemplateError::Type { line: 3 }));
    assert!(matches!(render("{{ 'a' + missing }}"), Err(TemplateError::Failed { .. })));
    let quoting = render("{{ raise_exception('bad: ' + x['<é>']) }}");
    assert_eq!(quoting, Err(TemplateError::Raised { line: 1, message: None }));
}

#[test]
fn a_runaway_template_is_stopped() {
    let grow = |start: &str, step: &str, end: &str| {
        format!(
            "{{% set n = namespace(v={start}) %}}{{% for _ in range(99) %}}{{% set n.v = {step} %}}{{% endfor %}}{end}"
        )
    };
    for source in [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% set c = 'c' * 9999 %}{% endfor %}{% endfor %}".into(),
        "{% for a in range(99999) %}{{ 'a' * 999 }}{% endfor %}".into(),
        grow("'a' * 9999", "[n.v, n.v]", "{{ n.v|tojson }}"),
    ] {
        assert_eq!(render(&source), Err(TemplateError::Limit), "{source}");
    }
}
