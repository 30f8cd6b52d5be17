package undo

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"regkeep/reconcile/internal/node"
	"regkeep/registry"
	"regkeep/registry/intent"
)

var errDamaged = errors.New("its record is not whole; give the unchanged output of regkeep cleanup -json")

// rowsOf returns a record's services and checks. A record may come from any file.
func rowsOf(d intent.Deleted) (*registry.View, error) {
	serviceRows, checkRows := d.Services, d.Checks
	switch d.Key().Kind {
	case registry.KindService:
		serviceRows = []json.RawMessage{d.Row}
	case registry.KindCheck:
		serviceRows, checkRows = nil, []json.RawMessage{d.Row}
	default:
		var row registry.Node
		if json.Unmarshal(d.Row, &row) != nil || row.Name != d.Node {
			return nil, errDamaged
		}
	}
	services, err := decodeAll[registry.Service](serviceRows)
	if err != nil {
		return nil, err
	}
	checks, err := decodeAll[registry.Check](checkRows)
	if err != nil {
		return nil, err
	}
	view := registry.NewView(services, checks)
	lacksID := slices.ContainsFunc(node.KeysOf(view), func(key registry.Key) bool { return key.ID == "" })
	lacksService := d.ServiceID != "" && view.Service(d.ServiceID) == nil
	lacksCheck := d.CheckID != "" && view.Check(d.CheckID) == nil
	if d.Node == "" || lacksService || lacksCheck || lacksID {
		return nil, errDamaged
	}
	return view, nil
}

func decodeAll[T any](rows []json.RawMessage) ([]*T, error) {
	list := make([]*T, len(rows))
	for i, row := range rows {
		list[i] = new(T)
		if err := json.Unmarshal(row, list[i]); err != nil {
			return nil, fmt.Errorf("%w (%w)", errDamaged, err)
		}
	}
	return list, nil
}

// sameRows reports whether the catalog has a record's IDs only for what the record describes.
func sameRows(recorded, catalog *registry.View) bool {
	for _, service := range recorded.Services {
		row := catalog.Service(service.ID)
		if row != nil && (row.Name != service.Name || row.Address != service.Address || row.Port != service.Port) {
			return false
		}
	}
	return !slices.ContainsFunc(recorded.Checks, func(check *registry.Check) bool {
		row := catalog.Check(check.ID)
		return row != nil && row.ServiceID != check.ServiceID
	})
}

func rawOf(checks []*registry.Check) (rows []json.RawMessage) {
	for _, check := range checks {
		rows = append(rows, check.Raw)
	}
	return rows
}

// unitOf returns nil if a record has no definitions.
func unitOf(d intent.Deleted, marksSidecars bool) *registry.Unit {
	files := registry.Set{}
	for _, file := range d.Files {
		e, err := registry.ParseEntry(file.Kind, file.Definition)
		if err != nil {
			return nil
		}
		files[e.Key] = e
	}
	for _, u := range files.Units(marksSidecars) {
		if u.Head.Key == d.Key() {
			return u
		}
	}
	return nil
}
