use super::*;

fn conditions(model: &str, stock_version: &str) -> Conditions {
    Conditions { model: model.into(), stock_version: stock_version.into(), ..Default::default() }
}

fn refusal(path: &Path, conditions: &Conditions, features: &[&str]) -> Option<String> {
    let features = features.iter().copied().collect();
    Records::load(path).covers(conditions, &features).err().map(|why| why.to_string())
}

#[test]
fn a_pass_covers_its_own_conditions_and_features_until_withdrawn() {
    let folder = tempfile::tempdir().unwrap();
    let (path, passed) = (folder.path().join("new/records"), conditions("a/b", "3.5.0"));
    assert!(refusal(&path, &passed, &[]).unwrap().contains("has not passed"));
    for feature in ["greedy", "tools"] {
        Records::add(&path, &passed, &Features::from_iter([feature])).unwrap();
    }
    assert_eq!(refusal(&path, &passed, &["greedy", "tools"]), None);
    assert!(refusal(&path, &passed, &["beams", "tools"]).unwrap().ends_with("cover beams"));
    let updated = refusal(&path, &conditions("a/b", "3.5.1"), &["greedy"]).unwrap();
    assert!(updated.ends_with("conditions: stock version 3.5.0, now 3.5.1"), "{updated}");
    assert!(refusal(&path, &conditions("a/c", "3.5.0"), &["greedy"]).is_some());

    assert!(Records::withdraw(&path, &passed).unwrap());
    assert!(refusal(&path, &passed, &["greedy"]).is_some());
}

#[test]
fn a_file_of_release_0_1_0_is_kept_whole_beside_a_new_pass() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("records");
    let released = include_str!("../../../../../tests/fixtures/verified-0.1.0.json");
    fs::write(&path, released).unwrap();
    Records::check_writable(&path).unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), released);

    let old = read(&path).unwrap().passes.remove(0).conditions;
    let new = Conditions { mode: format!("{} (GPU-a, GPU-b, GPU-c)", old.mode), ..old.clone() };
    assert!(refusal(&path, &new, &["greedy"]).unwrap().contains("other conditions: mode"));
    Records::add(&path, &new, &Features::from_iter(["greedy"])).unwrap();
    assert_eq!([&old, &new].map(|it| refusal(&path, it, &["greedy"])), [None, None]);
    let differed = read(&path).unwrap().differences.remove(0).conditions;
    Records::add(&path, &differed, &Features::default()).unwrap_err();
}

#[test]
fn every_condition_counts() {
    let all = serde_json::to_value(Conditions::default()).unwrap();
    for key in all.as_object().unwrap().keys() {
        let mut changed = all.clone();
        changed[key] = "other".into();
        let changed = Conditions::deserialize(changed).unwrap();
        assert_eq!(changed.changes_since(&Conditions::default()).len(), 1, "{key}");
    }
}

#[test]
fn a_file_that_is_not_understood_covers_nothing_and_is_kept() {
    let folder = tempfile::tempdir().unwrap();
    let (path, passed) = (folder.path().join("records"), conditions("a/b", "3.5.0"));
    Records::add(&path, &passed, &Features::default()).unwrap();
    let good = fs::read_to_string(&path).unwrap();
    for (text, cause) in [
        (good.replace("\"version\": 1", "\"version\": 2"), "format 2"),
        (good.replace("\"driver\"", "\"other\""), "damaged"),
        (good[..good.len() / 2].into(), "damaged"),
        ("[]".into(), "damaged"),
    ] {
        fs::write(&path, &text).unwrap();
        assert!(refusal(&path, &passed, &[]).unwrap().contains(cause), "{text}");
        Records::add(&path, &passed, &Features::default()).unwrap_err();
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
    }
}

#[test]
fn writers_at_the_same_time_lose_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("records");
    let all: Vec<_> = (0..12).map(|model| conditions(&model.to_string(), "3.5.0")).collect();
    std::thread::scope(|scope| {
        for passed in &all {
            scope.spawn(|| Records::add(&path, passed, &Features::default()).unwrap());
        }
    });
    assert!(all.iter().all(|passed| refusal(&path, passed, &[]).is_none()));
}

fn agreement(task: &str, tokens: usize, features: &[&str]) -> Agreement {
    // Tasks whose names start alike have one result.
    Agreement {
        task: task.into(),
        result: task[..1].into(),
        tokens,
        features: features.iter().copied().collect(),
    }
}

#[test]
fn a_model_passes_after_enough_tokens_of_several_tasks_and_each_feature_after_a_quarter() {
    let folder = tempfile::tempdir().unwrap();
    let (path, model) = (folder.path().join("records"), conditions("a/b", "3.5.0"));
    let agree = |task, tokens, features| {
        let task = agreement(task, tokens, features);
        Records::add_agreement(&path, &model, &task, 100).unwrap().to_string()
    };
    // One answer counts for half at most, and once.
    assert_eq!(["long", "long", "long again"].map(|task| agree(task, 8000, &["greedy"])), [""; 3]);
    assert_eq!(agree("a", 24, &["greedy", "tools"]), "");
    assert_eq!(agree("b", 25, &["sampling"]), "");
    assert!(refusal(&path, &model, &["greedy"]).is_some());
    assert_eq!(agree("c", 1, &["greedy"]), "greedy, sampling");
    assert!(refusal(&path, &model, &["greedy", "tools"]).unwrap().ends_with("cover tools"));
    assert_eq!(agree("d", 1, &["greedy", "tools"]), "tools");
    assert_eq!(refusal(&path, &model, &["greedy", "tools"]), None);
}

#[test]
fn a_task_that_has_agreed_is_covered_alone_until_any_task_differs() {
    let folder = tempfile::tempdir().unwrap();
    let (path, model) = (folder.path().join("records"), conditions("a/b", "3.5.0"));
    let [seen, other] = ["seen", "other"].map(|task| agreement(task, 60, &["greedy"]));
    let covered = |model, task| Records::load(&path).covers_task(model, task).is_ok();
    assert!(Records::load(&path).assuming(&model, [&seen], 100).covers_task(&model, &seen).is_ok());
    assert!(!covered(&model, &seen));

    Records::add_agreement(&path, &model, &seen, 100).unwrap();
    assert!(covered(&model, &seen) && !covered(&model, &other));
    let updated = conditions("a/b", "3.5.1");
    assert!(!covered(&updated, &seen));

    Records::add_difference(&path, &model).unwrap();
    for task in [&seen, &other] {
        assert!(Records::add_agreement(&path, &model, task, 100).unwrap().is_empty());
        assert!(!covered(&model, task));
    }
    assert!(refusal(&path, &model, &[]).unwrap().contains("differed"));
}
