package nomad

import (
	"encoding/json"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestAGroupResolvesOnlyTheVariablesThatAreSure(t *testing.T) {
	var job jobSpec
	err := json.Unmarshal([]byte(`{"ID": "shop/1", "Name": "shop", "TaskGroups": [{"Name": "other"}, {"Name": "g",
		"Services": [{"Name": "${NOMAD_JOB_NAME}-${NOMAD_GROUP_NAME}", "Identity": {}}, {"Name": "own", "Provider": "nomad"}],
		"Tasks": [
			{"Name": "a", "Services": [{"Name": "${NOMAD_TASK_NAME}-${node.datacenter}", "Cluster": "east"}]},
			{"Name": "b", "Env": {"NOMAD_JOB_NAME": "x"}, "Services": [{"Name": "${NOMAD_JOB_NAME}", "Provider": "consul"}]}
		]}]}`), &job)
	want := Group{Tasks: []string{"a", "b"}, Services: []Service{
		{Pattern: "shop-g", LogsIn: true}, {Pattern: "a-*", Task: "a", Elsewhere: true}, {Pattern: "*", Task: "b"},
	}}
	if diff := cmp.Diff(want, job.group("g")); err != nil || diff != "" {
		t.Error(err, diff)
	}
}
