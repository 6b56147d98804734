//! The page's Markdown renderer, called directly in the browser.

use serde_json::{Value, json};

use super::browser::Browser;
use super::scripted_api::ScriptedApi;

/// Markdown, and its nodes as `tag(children)`. A paragraph's or a fence's line is `[text]`.
const CASES: &[(&str, &str)] = &[
    ("# A *b* #\n###### c\n#d", "h1(A em(b))h6(c)p([#d])"),
    ("a\r\nb\n\n\nc\n    d", "p([a][b])p([c][    d])"),
    ("**a *b* c** ***d*** ~~e~~ __f__", "p([strong(a em(b) c) em(strong(d)) del(e) strong(f)])"),
    ("*a**b**c* **注意：**这", "p([em(astrong(b)c) strong(注意：)这])"),
    ("2*3*4 x**2 y**2 a_b_c * d ~e~ **f", "p([2*3*4 x**2 y**2 a_b_c * d ~e~ **f])"),
    (r"\*a\* `*b*` `` c`d `` `e", "p([*a* code(*b*) code(c`d) `e])"),
    ("```js\n# a\n\n ~~~\n```\nb", "div(div(jsbutton(Copy))pre(code([# a\n][\n][ ~~~\n])))p([b])"),
    ("````\n```\nopen", "div(div(button(Copy))pre(code([```\n][open])))"),
    ("- a\n  - b\n\n    c\n- d\ne\n\nf", "ul(li(p([a])ul(li(p([b])p([c]))))li(p([d][e])))p([f])"),
    ("3. a\n  - b\n\n4. c\n- d", "ol3(li(p([a])ul(li(p([b]))))li(p([c])))ul(li(p([d])))"),
    ("1. ```\n    a\nb\n   ```", "ol1(li(div(div(button(Copy))pre(code([ a\n][b\n])))))"),
    ("> a\n> > - b\n\n* * *", "blockquote(p([a])blockquote(ul(li(p([b])))))hr()"),
    (
        "a\n| b | c |\n|:-|-:|\n| `d\\|e` | f | g |\n| h |\ni",
        "p([a])div(table(thead(tr(th(b)th(c)))tbody(tr(td(code(d|e))td(f | g))tr(td(h)))))p([i])",
    ),
    ("a | b\n-|-|-", "p([a | b][-|-|-])"),
    ("[*a*](https://b.test/c_(d) \"e\")", "p([a<https://b.test/c_(d)>(em(a))])"),
    ("(http://a.test/_b_c).", "p([(a<http://a.test/_b_c>(http://a.test/_b_c)).])"),
    ("<mailto:a@b.test>", "p([a<mailto:a@b.test>(mailto:a@b.test)])"),
    ("[http://a.test](http://b.test)", "p([a<http://b.test/>(http://a.test)])"),
    ("![a](http://b.test/c.png)", "p([a<http://b.test/c.png>(a)])"),
    ("$5 and **$6**, *7$* or *8$*", "p([$5 and strong($6), em(7$) or em(8$)])"),
    ("$A *b* `$C` **$d_*$**", "p([$A em(b) code($C) strong($d_*$)])"),
    ("- $$$\n- *a*: $$\n- *b*", "ul(li(p([$$$]))li(p([em(a): $$]))li(p([em(b)])))"),
    ("$$\n- a \\\\\n# *b*\n$$ *c*\n- d", r"p([$$][- a \\][# *b*][$$ em(c)])ul(li(p([d])))"),
    ("- *a* \\[\n  + \\{b\\}\n  \\]\n- c", r"ul(li(p([em(a) \[][+ \{b\}][\]]))li(p([c])))"),
    ("\\[ *a*\n\n*b*", r"p([\[ *a*])p([em(b)])"),
];

/// Each stays as it is written.
const PLAIN_TEXT: &[&str] = &[
    "<script>alert(1)</script><img src=x onerror=alert(1)> &lt;",
    "[a](javascript:alert(1)) [a](JaVaScRiPt:alert(1)) <javascript:alert(1)>",
    "[a](data:text/html,b) ![a](data:image/png;base64,AAAA) [a](file:///b)",
    "[a](/status) [a](//b.test) ![a](assets/icon.svg)",
    r"\(x^2\) \[ a_1 \\[2pt] *b* \] $\hat{y}_{i} = w_{1}$ $a^*b^*$ $$\{x\}$$ $ \{a\}_{*b*} $",
];

fn check(browser: &mut Browser, function: &str, argument: Value) -> Value {
    browser.on("html", &format!("it.checks.{function}({argument})"))
}

#[test]
#[ignore = "needs Chromium"]
fn markdown_is_safe_and_the_same_however_it_is_streamed() {
    let mut browser = Browser::start();
    let api = ScriptedApi::open_in(&mut browser);
    let checks = include_str!("markdown_checks.js");
    let load = format!("import('./assets/markdown.js').then({checks})");
    browser.on("html", &format!("{load}.then((checks) => {{ it.checks = checks }})"));

    for (text, nodes) in CASES {
        assert_eq!(check(&mut browser, "outline", json!(text)), *nodes, "{text}");
    }
    for text in PLAIN_TEXT {
        assert_eq!(check(&mut browser, "outline", json!(text)), format!("p([{text}])"));
    }
    assert_eq!(check(&mut browser, "findBadRandomText", json!(300)), Value::Null);

    // Each is a start, and a unit that is repeated to make one long block.
    for block in [
        ["", "word "],
        ["", "🌊"],
        ["", "a line\n"],
        ["```\n", "code\n"],
        ["```\n", "code"],
        ["$$\n", "a + b\n"],
        ["", "1. item\n"],
        ["", "> - item\n"],
        ["a|b\n-|-\n", "c|d\n"],
    ] {
        let redrawn = check(&mut browser, "charactersRedrawn", json!(block)).as_u64().unwrap();
        assert!((1..=4096).contains(&redrawn), "{redrawn} for {block:?}");
    }
    for unit in ["> ", "+ ", "*a ", "*a **b ", "[", "[a](", "`a``b", "<a", "|", "http://", " "] {
        let depth = check(&mut browser, "depthOfRepeated", json!(unit)).as_u64().unwrap();
        assert!(depth < 100, "{depth} for {unit:?}");
    }
    api.close();
}
