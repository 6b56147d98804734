use crynux_tests::Launch;

#[test]
fn bash_completes_commands_options_and_values() {
    let script = Launch::new("completions").arg("bash").succeeds();
    let complete = |words: &[&str]| {
        let ask = r#"source /dev/stdin
            read -r -a rule < <(complete -p crynux-launch)
            COMP_WORDS=("$0" "$@") COMP_CWORD=$#
            "${rule[-2]}" "$0" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
            echo "${COMPREPLY[*]}""#;
        let bash = Launch::of("bash").args(["-c", ask, "crynux-launch"]);
        bash.args(words).stdin(script.clone()).succeeds()
    };
    assert_eq!(complete(&["dow"]), "download\n");
    assert_eq!(complete(&["run", "--max-n"]), "--max-new-tokens\n");
    assert_eq!(complete(&["bench", "decode", "--numerics", "inv"]), "invariant\n");
}
